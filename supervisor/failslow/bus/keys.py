"""The names in Redis."""

TERMINATE_CTL = "terminate_ctl"
TERMINATE = "terminate"
BATCH_DISTRIBUTION = "batch_distribution"
DP_VERSION = "dp_version"
FINISHED = "finished"
LAST_ERROR = "last_error"
TRAINLOG_DIR = "trainlog_dir"
TOTAL_NUM_LAYERS = "total_num_layers"
GLOBAL_BATCH_SIZE = "global_batch_size"
MICRO_BATCH_SIZE = "micro_batch_size"
CUR_ITER_TIME = "cur_iter_time"
MIN_ITER_TIME = "min_iter_time"
LAYERS_PREFIX = "pp_num_layers_"
OFFSET_PREFIX = "pp_offset_"

RESTART_IN_MEMORY = "123"
RESTART_ON_DISK = "321"
NO_REQUEST = "None"

ORDER = "failslow:order"
"""Also the channel on which a new order is announced."""
ALIVE = "failslow:alive"
"""The order's serial. It expires when the controller does not renew it."""
INBOX = "failslow:inbox"
REQUESTS = "failslow:requests"
STATUS = "failslow:status"
WORKERS = "failslow:workers"
RANKS = "failslow:ranks"


def result(request_id: str) -> str:
    return f"failslow:result:{request_id}"
