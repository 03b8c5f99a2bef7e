"""Which weights are calibrated as an output head, and in what chunks. A head is too tall to treat as other layers."""

import re

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.planning.jobs import TensorJob
from qconvert.schemes.scheme import WHOLE

_HEAD_NAME = re.compile(r"(^|\.)(lm_head|embed_out|decoder)\.weight$")
_MIN_VOCABULARY = 2**14
_CHUNK_WEIGHTS = 2**24


def is_head(entry: ManifestEntry) -> bool:
    """Whether a calibrated weight has a row for each token. An embedding is calibrated only if it is also the head."""
    if entry.role not in ("head", "embedding") or len(entry.source.shape) != 2:
        return False
    return entry.role == "embedding" or bool(_HEAD_NAME.search(entry.name)) or entry.source.shape[0] >= _MIN_VOCABULARY


def head_chunk_rows(job: TensorJob) -> int:
    """The rows in each chunk, or 0 if the matrix is needed whole: for a low-rank correction or one shared scale."""
    if not is_head(job.entry) or not job.chunking.step or job.qspec.scheme.block[0] == WHOLE:
        return 0
    return job.chunking.at_most(_CHUNK_WEIGHTS // job.qspec.shape[1]).rows
