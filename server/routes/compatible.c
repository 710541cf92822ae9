/* The route that says whether a delta fits a base or a family. */
#include "server/http/response.h"
#include "server/routes/describe.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

static td_status judge(td_fit *fit, const td_request *request, td_error *err)
{
    td_text name = td_request_param(request, "base"), family = td_request_param(request, "family");
    if (!name.length == !family.length)
        return td_fail(err, TD_INVALID_PARAMETER,
                       "give either base=, a model's id, or family=, such as family=sdxl");
    if (family.length)
        return td_fit_family(fit, request->model, family.data, err);
    td_model *base;
    TD_TRY(td_find_other_model(&base, request, "base", err));
    return td_fit_base(fit, request->model, base, err);
}

td_status td_route_compatible(td_request *request, td_error *err)
{
    td_fit fit = {0};
    td_status status = judge(&fit, request, err);
    if (status == TD_OK)
        status = td_respond_json(request, td_describe_fit(&fit), err);
    td_buffer_free(&fit.why);
    return status;
}
