PRAGMA auto_vacuum = FULL;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE counters (key TEXT PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "counters" VALUES('[["user","alice"]]','{"labels":[["user","alice"]],"start":1772334000.0,"last_used":1772334000.0,"gpu_seconds":7.0,"measured_gpu_seconds":0.0,"busy_gpu_seconds":0.0,"energy_joules":null}');
CREATE TABLE finished (
    position INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, age_clock REAL NOT NULL,
    ended_at REAL NOT NULL, uid INTEGER, user TEXT, job_id TEXT, parent_job_id TEXT, pod TEXT,
    json TEXT NOT NULL
);
INSERT INTO "finished" VALUES(1,'18/0',9.30998794501647353172e-07,1772337600.0,5001,'alice','18','17',NULL,'{"id":"18/0","node_name":"gpu12","owner":{"source":"slurm","job_id":"18","user":"alice"},"details":{"job_name":"train","array_job_id":"17","array_task_id":"0","run":"0"},"uid":5001,"gpu":{"index":0,"uuid":"GPU-0","model":"NVIDIA H100 80GB HBM3","instance_id":null,"profile":"","memory_total_bytes":null},"start":1772334000.0,"end":1772337600.0,"is_running":false,"gpu_seconds":3600.0,"measured_gpu_seconds":3600.0,"busy_gpu_seconds":3240.0,"energy_joules":1800000.0,"energy_is_estimate":false,"peak_memory_bytes":64424509440,"throttled_seconds":{"hw_power_brake":2400.0},"xids":[{"code":31,"count":2,"at":1772334720.0,"meaning":"Access to a bad memory address","action":"restart_app"}],"issues":[{"reason":"power_brake","at":1772334060.0,"meaning":"The power supply''s brake signal keeps the GPU slow","action":"inspect"}]}');
CREATE TABLE last_save (saved_at REAL NOT NULL, age_clock REAL NOT NULL, notes TEXT NOT NULL);
INSERT INTO "last_save" VALUES(1772337600.0,9.30998794501647353172e-07,'');
CREATE TABLE running (key TEXT PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "running" VALUES('pod/1','{"id":"pod/1","node_name":"gpu12","owner":{"source":"kubelet","namespace":"research","pod":"training-0"},"details":{},"uid":null,"gpu":{"index":1,"uuid":"GPU-1","model":"NVIDIA H100 80GB HBM3","instance_id":null,"profile":"","memory_total_bytes":null},"start":1772334000.0,"end":1772337600.0,"is_running":true,"gpu_seconds":3600.0,"measured_gpu_seconds":3600.0,"busy_gpu_seconds":3240.0,"energy_joules":1800000.0,"energy_is_estimate":false,"peak_memory_bytes":64424509440,"throttled_seconds":{},"xids":[],"issues":[]}');
CREATE INDEX by_end ON finished (ended_at);
CREATE INDEX by_job ON finished (job_id) WHERE job_id IS NOT NULL;
CREATE INDEX by_parent_job ON finished (parent_job_id) WHERE parent_job_id IS NOT NULL;
CREATE INDEX by_pod ON finished (pod) WHERE pod IS NOT NULL;
COMMIT;
