/* A PyTorch file: the object that was saved, and the storages that hold its tensors' data. */
#pragma once

#include "core/formats/pytorch/pickle.h"
#include "core/formats/zip.h"

typedef struct td_checkpoint {
    td_cursor *in;
    td_pickles pickles;
    td_py root;
    td_py constants; /* of TorchScript code; None in other files */
    /* The storages of a legacy file are entered here too, as stored members named by their keys. */
    td_zip zip;
    td_text directory;   /* of the archive's members, with its slash */
    uint64_t legacy_end; /* of the last storage; 0 unless the file is legacy */
    bool is_zip, big_endian, fails_crc;
    td_buffer scratch;
} td_checkpoint;

bool td_checkpoint_recognises(td_text head);
bool td_checkpoint_recognises_zip(const td_zip *zip);

/* For an unrelated file with a checkpoint's name, such as Python's own .pth, the root is None. The
 * checkpoint must be freed even after a failure. */
td_status td_checkpoint_read(td_checkpoint *checkpoint, td_cursor *in, td_error *err);
void td_checkpoint_free(td_checkpoint *checkpoint);

/* Finds and locates the storage of this key. In a zip it lies in `folder`, such as "data/". */
td_status td_checkpoint_storage(const td_zip_member **storage, td_checkpoint *checkpoint,
                                const char *folder, td_text key, td_error *err);
