BEGIN TRANSACTION;
CREATE TABLE deliveries (
    id TEXT PRIMARY KEY, task TEXT NOT NULL REFERENCES tasks ON DELETE CASCADE,
    topic TEXT NOT NULL, status TEXT NOT NULL DEFAULT 'pending');
INSERT INTO "deliveries" VALUES('d1','t1','result','played');
CREATE TABLE projects (id TEXT PRIMARY KEY, owner TEXT, remembered INTEGER NOT NULL);
INSERT INTO "projects" VALUES('p1',NULL,1);
INSERT INTO "projects" VALUES('p2','37e3ce176ec04ebabbd7908acce3b9b4',0);
CREATE TABLE runs (
    id TEXT PRIMARY KEY, task TEXT NOT NULL REFERENCES tasks ON DELETE CASCADE, lane TEXT NOT NULL);
INSERT INTO "runs" VALUES('r1','t1','main');
INSERT INTO "runs" VALUES('r2','t2','main');
CREATE TABLE tasks (
    id TEXT PRIMARY KEY, project TEXT NOT NULL REFERENCES projects ON DELETE CASCADE,
    request TEXT NOT NULL, status TEXT NOT NULL DEFAULT 'running', result TEXT NOT NULL DEFAULT '');
INSERT INTO "tasks" VALUES('t1','p1','Book a table for two.','completed','Booked for seven.');
INSERT INTO "tasks" VALUES('t2','p2','Order a taxi.','running','');
CREATE TABLE untold_losses (id INTEGER PRIMARY KEY);
CREATE TABLE worker_events (
    task TEXT NOT NULL REFERENCES tasks ON DELETE CASCADE, kind TEXT NOT NULL, text TEXT NOT NULL);
INSERT INTO "worker_events" VALUES('t1','progress','Looking.');
COMMIT;
PRAGMA user_version = 1;
