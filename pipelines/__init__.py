import ddb.stages.parent  # noqa: F401 (notes who DVC is, before the slow imports)
from ddb.startup import collect_garbage_rarely

collect_garbage_rarely()
