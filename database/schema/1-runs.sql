-- The runs. Times are in microseconds since 1970.

create table levada.runs (
    id bytea primary key,
    -- The term that holds the run. Null once it has ended, 0 while it waits for a home, and
    -- `-1 - node` while that node's journal is being moved in.
    term bigint,
    -- The batch in which that term claimed it.
    claimed_in bigint,
    workflow text collate "C" not null,
    version text collate "C" not null,
    status text collate "C" not null,
    redrives bigint not null,
    key text collate "C",
    parent bytea,
    child_name text collate "C",
    created_at bigint not null,
    ended_at bigint,
    expires_at bigint,
    -- True if the run has left the history, and stays only for its key.
    is_key_only bool not null,
    bytes bigint not null,
    -- JSON.
    head text not null,
    -- An unfinished run's `concurrency` queue, the id of its entry, and its place in the order.
    queue text collate "C",
    entry bigint,
    place bigint
) with (autovacuum_vacuum_scale_factor = 0.02);

create index runs_listed on levada.runs (workflow, status, created_at, id) where not is_key_only;
create unique index runs_by_key on levada.runs (key, workflow) where key is not null;
create index runs_by_parent on levada.runs (parent, child_name) where parent is not null;
create index runs_by_term on levada.runs (term) where term is not null;
create index runs_by_expiry on levada.runs (expires_at) where expires_at is not null;
create index runs_by_version on levada.runs (version) where status <> 'succeeded' and not is_key_only;
create index runs_by_queue on levada.runs (queue, place) where queue is not null;

-- Runs from journals bring places below zero, and so stand before all others.
create sequence levada.places;

-- A run's input, end, records and signals. Each has its `data` here, or names a `large` value.
create table levada.slots (
    run bytea,
    slot bytea,
    data bytea,
    large bigint,
    length bigint not null,
    primary key (run, slot)
) with (autovacuum_vacuum_scale_factor = 0.02);

create index slots_by_large on levada.slots (large) where large is not null;

create table levada.large_values (
    id bigint primary key,
    -- The term that is writing it. Null once its commit has come.
    term bigint,
    created_at timestamptz not null default now()
);

create table levada.chunks (
    value bigint references levada.large_values,
    number int,
    data bytea not null,
    primary key (value, number)
);
-- Compressing would cost more time than writing.
alter table levada.chunks alter data set storage external;

-- The runs that have left the history, while their slots are deleted.
create table levada.dropped_runs (id bytea primary key);

-- The nodes whose journals have been moved in.
create table levada.moved_in (node int primary key);

-- Lists the workflows that have runs, with one step through the index for each.
create function levada.workflows() returns setof text language sql stable as $$
    with recursive found (name) as (
        select min(workflow) from levada.runs where not is_key_only
        union all
        select (select min(workflow) from levada.runs where workflow > name and not is_key_only)
        from found where name is not null
    )
    select name from found where name is not null
$$;
