-- The layout of a store, and the operations that take more than one statement. A change here needs a new format.
--
-- Names and keys are bytes, so that their order depends on no collation. An index cannot hold a long one, so
-- where it is looked up (`id`, `name`, `place`, `queue`, `tag`) it is shortened; see `indexable` in commits.py.
-- Advisory locks are (class, number), where the class is 0x4D435000 plus:
--   0  setting up      1  a slot      2  a log      3  a channel's subscribers      4  its publishers

CREATE TABLE state (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    format integer NOT NULL,
    started timestamptz NOT NULL DEFAULT pg_postmaster_start_time(),  -- of the server's run that last served it
    channel_salt uuid NOT NULL DEFAULT gen_random_uuid());

-- A commit locks the slot of each table that it writes to, and counts itself there.
CREATE TABLE slots (slot integer PRIMARY KEY, revision bigint NOT NULL DEFAULT 0) WITH (fillfactor = 10);
CREATE VIEW revisions AS SELECT array_agg(revision ORDER BY slot) AS revisions FROM slots;
-- How much of each earlier run was left when the next began.
CREATE TABLE runs (started timestamptz PRIMARY KEY, revisions bigint[] NOT NULL);
CREATE TABLE serials (writer text PRIMARY KEY, number bigint NOT NULL, used timestamptz NOT NULL) WITH (fillfactor = 30);

CREATE TABLE records (
    tbl text, id bytea, key bytea NOT NULL, version text NOT NULL, expires float8, indexes bytea NOT NULL,
    value bytea NOT NULL, PRIMARY KEY (tbl, id));
CREATE INDEX records_by_expiry ON records (expires) WHERE expires IS NOT NULL;

CREATE TABLE ranks (
    tbl text, name bytea, place bytea, id bytea NOT NULL, rank bytea NOT NULL, PRIMARY KEY (tbl, name, place));
CREATE INDEX ranks_by_record ON ranks (tbl, id);
CREATE TABLE sizes (tbl text, name bytea, size bigint NOT NULL, PRIMARY KEY (tbl, name));

CREATE TABLE jobs (
    id bytea PRIMARY KEY, queue bytea NOT NULL, whole_queue bytea NOT NULL, key bytea NOT NULL, due float8 NOT NULL);
CREATE INDEX jobs_by_due ON jobs (queue, due, id);

CREATE TABLE counters (id bytea PRIMARY KEY, name bytea NOT NULL, value bigint NOT NULL, expires float8);
CREATE INDEX counters_by_expiry ON counters (expires) WHERE expires IS NOT NULL;

CREATE SEQUENCE positions;
-- Trimming starts at the oldest, so what it has removed must not lie there for long.
CREATE TABLE entries (
    position bigint, time float8 NOT NULL, log text, tags bytea[] NOT NULL, value bytea NOT NULL,
    PRIMARY KEY (log, position)) WITH (autovacuum_vacuum_scale_factor = 0.01);
CREATE TABLE tags (log text, tag bytea, position bigint, PRIMARY KEY (log, tag, position));
CREATE INDEX tags_by_entry ON tags (log, position);

CREATE TYPE appended AS (position bigint, time float8, log text, tags bytea[], indexed bytea[], value bytea);

-- A commit is one statement, so a gateway that stalls or dies holds no lock. A record with no value, and a job
-- with no due time, are to be removed. Returns NULL if a check fails, or else the new revision of each slot.
CREATE FUNCTION apply(
    now float8, own_slots integer[], logs integer[], serial serials, checks records[], new_records records[],
    new_ranks ranks[], new_jobs jobs[], new_counters counters[], new_entries appended[]
) RETURNS bigint[] LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    own integer;
    wanted records;
    job jobs;
    entry appended;
    left_index bytea;
    reached bigint;
    raised bigint[] := '{}';
BEGIN
    -- Both lists are sorted, so two commits cannot deadlock.
    PERFORM pg_advisory_xact_lock(x'4D435001'::integer, slot) FROM unnest(own_slots) slot;
    PERFORM pg_advisory_xact_lock_shared(x'4D435002'::integer, log) FROM unnest(logs) log;

    IF NOT EXISTS (SELECT FROM serials WHERE writer = serial.writer AND number >= serial.number) THEN
        FOREACH wanted IN ARRAY checks LOOP
            IF wanted.version <> coalesce((
                SELECT version FROM records
                WHERE tbl = wanted.tbl AND id = wanted.id AND (expires IS NULL OR expires > now)), '') THEN
                RETURN NULL;
            END IF;
        END LOOP;

        IF serial.writer IS NOT NULL THEN
            INSERT INTO serials VALUES (serial.writer, serial.number, transaction_timestamp())
            ON CONFLICT (writer) DO UPDATE SET number = excluded.number, used = excluded.used;
        END IF;

        IF new_records <> '{}' THEN
            FOREACH wanted IN ARRAY new_records LOOP
                DELETE FROM records WHERE tbl = wanted.tbl AND id = wanted.id;
                CONTINUE WHEN NOT FOUND;
                FOR left_index IN DELETE FROM ranks WHERE tbl = wanted.tbl AND id = wanted.id RETURNING name LOOP
                    DELETE FROM sizes WHERE tbl = wanted.tbl AND name = left_index AND size = 1;
                    UPDATE sizes SET size = size - 1 WHERE tbl = wanted.tbl AND name = left_index;
                END LOOP;
            END LOOP;
            INSERT INTO records SELECT * FROM unnest(new_records) WHERE value IS NOT NULL;
            INSERT INTO ranks SELECT * FROM unnest(new_ranks);
            INSERT INTO sizes SELECT tbl, name, count(*) FROM unnest(new_ranks) GROUP BY tbl, name
            ON CONFLICT (tbl, name) DO UPDATE SET size = sizes.size + excluded.size;
        END IF;

        FOREACH job IN ARRAY new_jobs LOOP
            IF job.due IS NULL THEN
                DELETE FROM jobs WHERE id = job.id;
            ELSE
                INSERT INTO jobs SELECT job.* ON CONFLICT (id) DO UPDATE SET due = excluded.due;
            END IF;
        END LOOP;

        IF new_counters <> '{}' THEN
            INSERT INTO counters SELECT * FROM unnest(new_counters)
            ON CONFLICT (id) DO UPDATE SET value = excluded.value, expires = excluded.expires;
        END IF;

        FOREACH entry IN ARRAY new_entries LOOP
            IF entry.position IS NULL THEN
                entry.position := nextval('positions');
            ELSE
                PERFORM setval('positions', greatest(entry.position, last_value)) FROM positions;
            END IF;
            INSERT INTO entries VALUES (entry.position, entry.time, entry.log, entry.tags, entry.value)
            ON CONFLICT DO NOTHING;
            IF FOUND AND entry.indexed <> '{}' THEN
                INSERT INTO tags SELECT DISTINCT entry.log, tag, entry.position FROM unnest(entry.indexed) tag;
            END IF;
        END LOOP;
    END IF;

    -- Also for a repeat, which then waits for a synchronous standby as the first attempt had to.
    FOREACH own IN ARRAY own_slots LOOP
        UPDATE slots SET revision = revision + 1 WHERE slot = own RETURNING revision INTO reached;
        raised := raised || reached;
    END LOOP;
    RETURN raised;
END $$;

-- Appends commit in any order. This waits for those under way, so that no entry can still appear up to the
-- position that it returns.
CREATE FUNCTION settled_position(log integer) RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(x'4D435002'::integer, log);
    RETURN (SELECT CASE WHEN is_called THEN last_value ELSE 0 END FROM positions);
END $$;

-- Any role that may connect to the database can use a channel whose name it knows.
CREATE FUNCTION channel_name(channel bytea) RETURNS text LANGUAGE sql SET search_path FROM CURRENT
RETURN (SELECT left(encode(sha256(uuid_send(channel_salt) || channel), 'hex'), 48) FROM state);

-- NOTIFY cannot say whether anyone listens. So a subscriber holds a lock, which ends with its connection.
-- NOTIFY also takes only 8,000 bytes of text. The parts of one transaction arrive together and in order,
-- and each starts with the number of those that follow it.
CREATE FUNCTION publish(channel bytea, lock integer, message bytea)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    part_bytes CONSTANT integer := 5700;
    last integer := greatest(length(message) - 1, 0) / part_bytes;
    name text := channel_name(channel);
BEGIN
    -- One publisher asks at a time, or it could take another's question for a subscriber.
    PERFORM pg_advisory_xact_lock(x'4D435004'::integer, lock);
    IF (SELECT pg_advisory_unlock(x'4D435003'::integer, lock) WHERE pg_try_advisory_lock(x'4D435003'::integer, lock)) THEN
        RETURN false;
    END IF;
    FOR part IN 0..last LOOP
        PERFORM pg_notify(name, last - part || ' ' || encode(substr(message, part * part_bytes + 1, part_bytes), 'base64'));
    END LOOP;
    RETURN true;
END $$;
