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

# health-checks.md. An issue ends "a minute later" at most, and its state is read every 14 s.
ISSUE_SHOWS = 60.0
ISSUE_ENDS = 60.0 + 14.0
THROTTLE_READ = 4.0

# dcgm.md. Its worker is supervised like NVML's.
DCGM_SAMPLE = 1.5 * INTERVAL + 2.0
DCGM_ACTIVITY = NEW_ACTIVITY + INTERVAL
DCGM_RETURN = WORKER_RETRY + WORKER_SWITCH

# device-plugin.md, "Faults"
OFFER = VALUE + 1.0

# quarantine.md and repair.md
QUARANTINE = 10.0
AUTO_RESET_AGE = 2.0

# slurm.md, "The controller"
CONTROLLER_RETRY = 5.0

# usage-metrics.md: a change is noticed within a second, and its GPU is then read.
NOTICE = 1.0 + INTERVAL
USAGE_SAVE = 10.0

# soak.md
MEMORY_GROWTH = 2 * 2**20
# The agent remembers each ended record for an hour, so that it counts no run twice.
RECORD_MEMORY = 580
SCRAPE_PERIOD = 0.1
# Prometheus's default.
SCRAPE_TIMEOUT = 10.0
SCRAPERS = 100
# Between their rounds, each of which takes about as long.
BURST_PAUSE = 0.05
IDLE_CONNECTIONS = 200
