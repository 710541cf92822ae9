/* PyTorch checkpoints: what torch.save writes, in either container, and TorchScript archives. */
#include "core/formats/pytorch/checkpoint.h"
#include "core/formats/registry.h"

static td_status read_table(td_builder *table, td_cursor *in, td_error *err)
{
    td_checkpoint checkpoint;
    td_status status = td_checkpoint_read(&checkpoint, in, err);
    if (status == TD_OK)
        status = td_checkpoint_report_tensors(table, &checkpoint, err);
    td_checkpoint_free(&checkpoint);
    return status;
}

static td_status read_metadata(td_meta *out, td_cursor *in, td_error *err)
{
    td_checkpoint checkpoint;
    td_status status = td_checkpoint_read(&checkpoint, in, err);
    if (status == TD_OK)
        status = td_checkpoint_report_metadata(out, &checkpoint, err);
    td_checkpoint_free(&checkpoint);
    return status;
}

const td_format td_format_pytorch = {
    .importer = {.abi = TD_PLUGIN_ABI,
                 .struct_size = sizeof(td_importer),
                 .format = "pytorch",
                 .read_table = read_table,
                 .read_metadata = read_metadata,
                 .stream_open = td_zip_stream_open,
                 .stream_read = td_zip_stream_read,
                 .stream_close = td_zip_stream_close},
    .recognises = td_checkpoint_recognises,
    .recognises_zip = td_checkpoint_recognises_zip,
    /* Any program may write a .bin, so only the names that Hugging Face gives weights count. */
    .names = (const char *const[]){"*.pt", "*.pth", "*.pth.tar", "*.ckpt", "*pytorch_model*.bin",
                                   "adapter_model*.bin", "pytorch_lora_weights*.bin",
                                   "learned_embeds*.bin", "ip-adapter*.bin", NULL},
};
