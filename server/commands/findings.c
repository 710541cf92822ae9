#include "server/commands/findings.h"

#include <inttypes.h>

static void begin_line(td_buffer *text, const td_model *model)
{
    td_append_printable(text, td_text_of(model->id));
    td_buffer_puts(text, ": ");
}

static void append_findings(td_buffer *text, const td_check *item)
{
    const td_summary *summary = &item->summary;
    if (summary->nan)
        td_buffer_printf(text, "%" PRIu64 " NaN, ", summary->nan);
    if (summary->inf)
        td_buffer_printf(text, "%" PRIu64 " infinite, ", summary->inf);
    if (summary->nan || summary->inf) {
        td_buffer_puts(text, "the first at ");
        td_summary_append_index(text, summary, &item->outline);
        td_buffer_puts(text, summary->f16_overflow ? "; " : "");
    }
    if (summary->f16_overflow)
        td_buffer_printf(text, "%" PRIu64 " would overflow f16, with magnitudes up to %g",
                         summary->f16_overflow, td_largest_magnitude(summary));
}

void td_append_tensor_line(td_buffer *text, const td_check *item)
{
    begin_line(text, item->subject.entry.model);
    td_append_printable(text, item->subject.entry.name);
    td_buffer_puts(text, ": ");
    if (item->error.code == TD_OK) {
        append_findings(text, item);
    } else {
        td_buffer_puts(text, td_check_is_undecoded(item) ? "read, but not decoded: " : "broken: ");
        td_append_printable(text, td_text_of(item->error.message));
    }
    td_buffer_puts(text, "\n");
}

void td_append_model_lines(td_buffer *text, const td_model *model, const td_checker *t)
{
    for (size_t i = 0; i < model->warning_count; i++) {
        begin_line(text, model);
        td_buffer_puts(text, "warning: ");
        td_append_printable(text, td_text_of(model->warnings[i]));
        td_buffer_puts(text, "\n");
    }
    begin_line(text, model);
    if (t->error.code != TD_OK) {
        td_buffer_puts(text, "broken: ");
        td_append_printable(text, td_text_of(t->error.message));
    } else {
        if (t->faulty)
            td_buffer_printf(text, "faults in %zu of ", t->faulty);
        else
            td_buffer_puts(text, "ok, ");
        td_buffer_printf(text, "%zu tensor%s", t->read, td_plural(t->read));
    }
    if (t->undecoded)
        td_buffer_printf(text, " (%zu not decoded)", t->undecoded);
    td_buffer_puts(text, "\n");
}
