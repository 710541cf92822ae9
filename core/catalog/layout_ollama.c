/* An Ollama store: manifests/<host>/<namespace>/<model>/<tag> lists layers, which lie in blobs/. A
 * model is served under the name that `ollama list` shows. */
#include "core/base/util.h"
#include "core/catalog/place.h"
#include "core/formats/registry.h"

/* The layers that hold weights, and what each adds to the model's name. */
static const struct {
    const char *role, *suffix;
} weight_layers[] = {
    {"model", ""}, {"tensor", ""}, {"projector", "/projector"}, {"adapter", "/adapter"}};

static bool claims(const td_place *place)
{
    const td_dirent *manifests = td_folder_entry(&place->folder, "manifests");
    const td_dirent *blobs = td_folder_entry(&place->folder, "blobs");
    return manifests && manifests->type == TD_ENTRY_DIRECTORY && blobs && blobs->leads_to_directory;
}

/* The place of the store that holds this directory of manifests. */
static td_place *store_of(td_place *place)
{
    while (!claims(place))
        place = place->parent;
    return place;
}

/* "registry.ollama.ai/library/phi" is known as "phi". */
static const char *short_name(const char *name)
{
    static const char host[] = "registry.ollama.ai/", library[] = "library/";
    if (!td_starts_with(name, host))
        return name;
    name += strlen(host);
    return td_starts_with(name, library) ? name + strlen(library) : name;
}

static td_status add_layers(td_scan *scan, td_model_builder *builder, td_folder *store,
                            const td_table *manifest, const char *suffix, td_error *err)
{
    /* Externals are in the manifest's order, which the parts of a split model must keep. */
    bool *wanted = td_arena_alloc(&store->arena, manifest->external_count * sizeof *wanted);
    if (!wanted)
        return td_fail_memory(err);
    for (size_t p = 0; p < manifest->placement_count; p++)
        for (size_t w = 0; w < TD_COUNT(weight_layers); w++)
            if (strcmp(manifest->placements[p].name, weight_layers[w].role) == 0 &&
                strcmp(suffix, weight_layers[w].suffix) == 0)
                wanted[manifest->placements[p].external] = true;

    for (size_t i = 0; i < manifest->external_count; i++) {
        const char *path = td_arena_printf(&store->arena, "blobs/%s", manifest->externals[i].path);
        if (wanted[i])
            TD_TRY(path ? td_scan_add_weights(scan, builder, store, path, err)
                        : td_fail_memory(err));
    }
    /* Files are listed relative to the entry file's directory. */
    for (size_t i = 0; i < TD_ITEM_COUNT(&builder->members, td_member); i++) {
        td_file *file = &TD_ITEMS(&builder->members, td_member)[i].file;
        file->name = td_base_name(file->name);
    }
    return TD_OK;
}

static bool has_adapter(const td_table *manifest)
{
    for (size_t p = 0; p < manifest->placement_count; p++)
        if (strcmp(manifest->placements[p].name, "adapter") == 0)
            return true;
    return false;
}

/* The Hub's clients refuse a colon in a repo's name, and a third part such as hf.co. */
static td_status record_repo(td_scan *scan, td_place *place, td_model *model,
                             const td_table *manifest, const char *name, const char *suffix,
                             td_error *err)
{
    td_arena *arena = &place->folder.arena;
    const char *prefix = store_of(place)->prefix, *tag = manifest->file.name;
    bool has_host = strchr(name, '/') != strrchr(name, '/');
    const char *repos[3] = {td_arena_printf(arena, "%s%s-%s%s%s", prefix,
                                            has_host ? strchr(name, '/') + 1 : name, tag,
                                            suffix[0] ? "-" : "", suffix[0] ? suffix + 1 : "")};
    if (!suffix[0] && strcmp(tag, "latest") == 0)
        repos[1] = td_arena_printf(arena, "%s%s", prefix, name);
    TD_TRY(td_arena_check(arena, err));
    td_directory contents = {.main = model, .needs_adapter = !suffix[0] && has_adapter(manifest)};
    /* llama.cpp takes any file with this extension, and would run it without its adapter. */
    if (td_model_is_gguf(model) && model->member_count == 1 && !contents.needs_adapter)
        contents.gguf_name =
            td_arena_printf(&scan->section->arena, "%s.gguf", td_base_name(repos[0]));
    return td_scan_record_alone(scan, place, &contents, repos, err);
}

static td_status list_model(td_scan *scan, td_place *place, const td_table *manifest,
                            const char *suffix, td_error *err)
{
    td_place *store = store_of(place);
    td_arena *arena = &place->folder.arena;
    const char *name = short_name(place->alias + strlen(store->prefix)), *tag = manifest->file.name;
    const char *tagged = td_arena_printf(arena, "%s:%s%s", name, tag, suffix);
    const char *untagged = td_arena_printf(arena, "%s%s%s", store->prefix, name, suffix);
    TD_TRY(td_arena_check(arena, err));

    td_model_builder builder;
    td_model_builder_init(&builder, store->prefix, tagged);
    if (manifest->code != TD_OK && !suffix[0])
        td_model_builder_fail(&builder, TD_INVALID_MODEL, "its manifest: %s", manifest->message);
    if (add_layers(scan, &builder, &store->folder, manifest, suffix, err) != TD_OK) {
        td_model_builder_free(&builder);
        return err->code;
    }
    td_model *model;
    TD_TRY(td_scan_list(&model, scan, store, &builder, err));
    if (model && strcmp(tag, "latest") == 0)
        td_scan_alias(scan, store, model, untagged);
    return model ? record_repo(scan, place, model, manifest, name, suffix, err) : TD_OK;
}

static td_status visit_manifests(td_scan *scan, td_place *place, td_error *err)
{
    for (size_t i = 0; i < place->folder.count; i++) {
        const td_dirent *entry = &place->folder.entries[i];
        if (entry->type == TD_ENTRY_DIRECTORY)
            TD_TRY(td_scan_descend(scan, place, entry, entry->file.name, visit_manifests, err));
        if (entry->type == TD_ENTRY_UNUSABLE)
            TD_TRY(td_scan_list_unusable(scan, place, entry->file.name, entry->problem, err));
        if (entry->type != TD_ENTRY_FILE || place->parent == store_of(place))
            continue;
        td_known_file *known;
        TD_TRY(td_scan_read(&known, scan, &entry->file, &td_ollama_manifest_importer, err));
        for (size_t w = 0; w < TD_COUNT(weight_layers); w++)
            if (!w || strcmp(weight_layers[w].suffix, weight_layers[w - 1].suffix) != 0)
                TD_TRY(list_model(scan, place, known->table, weight_layers[w].suffix, err));
    }
    return TD_OK;
}

static td_status visit(td_scan *scan, td_place *place, td_error *err)
{
    const td_dirent *blobs = td_folder_entry(&place->folder, "blobs");
    if (blobs->type == TD_ENTRY_DIRECTORY)
        td_section_watch(scan->section, place->folder.watch, blobs->real, NULL);
    const td_dirent *manifests = td_folder_entry(&place->folder, "manifests");
    size_t outer_store = place->store_length;
    place->store_length = strlen(place->prefix);
    TD_TRY(td_scan_descend(scan, place, manifests, "", visit_manifests, err));

    /* The store may share its directory with ordinary models. */
    place->store_length = outer_store;
    td_dirent *entries = place->folder.entries;
    entries[manifests - entries].type = entries[blobs - entries].type = TD_ENTRY_ABSENT;
    return td_layout_plain.visit(scan, place, err);
}

const td_layout td_layout_ollama = {claims, visit};
