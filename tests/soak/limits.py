"""The delays that the docs allow, in seconds. None may be longer here than it is there."""

INTERVAL = 0.3

# architecture.md, "A cycle" and "Faults"
SLOW_GPU_WAIT = 0.5
READ_DEADLINE = 4.0
SILENT_ALONE = 4.0
WORKER_SWITCH = 2.0
WORKER_RETRY = 4.0
SETTLED = 10.0
WORKER_SILENCE = INTERVAL + 3.5
LOST_RETRY = 5.0
PROBE_PERIOD = 4.0
PAGE_LIFETIME = 10.0

# kubernetes.md, "Timing"
KUBELET_WAIT = 0.75
NEW_OWNER = INTERVAL + 2.0
NEW_ACTIVITY = NEW_OWNER + INTERVAL
PARTIAL_LIST_GRACE = 5.0
OUTAGE_MEMORY = 60.0

# metrics.md, "Profiling"
MAX_WINDOW = 2 * INTERVAL + 1

# From a change of the hardware to the page that shows it.
VALUE = INTERVAL + SLOW_GPU_WAIT + KUBELET_WAIT

# configuration.md, "Reloading"
FILE_WATCH = 2.0
RELOAD = FILE_WATCH + VALUE

# health.md, "What is stored"
SAVE_RETRY = 5.0

# soak.md
MEMORY_GROWTH = 2 * 2**20
SCRAPERS = 100
IDLE_CONNECTIONS = 200
