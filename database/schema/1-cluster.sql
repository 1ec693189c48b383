-- The tables about the cluster. Only controllers can open the columns named `sealed`.

create schema levada;

-- One row.
create table levada.installation (
    version int not null,
    -- The oldest version whose daemons can still use this schema.
    oldest_version int not null,
    -- The cluster's id, once its state is here.
    cluster text,
    connections bigint not null default 0,
    -- When a daemon last found that the database had lost commits.
    rewound_at timestamptz
);
insert into levada.installation (version, oldest_version) values (0, 1);

-- One row: the controller's state, and the lease of the one controller that may change it.
create table levada.leader (
    is_only bool primary key default true check (is_only),
    term bigint not null default 0,
    expires_at timestamptz not null default '-infinity',
    revision bigint not null,
    sealed bytea not null
);

create table levada.controllers (address text primary key, seen_at timestamptz not null);

-- The plans that are too large for the state.
create table levada.plans (id bigint primary key, sealed bytea not null);

create table levada.packs (
    version text collate "C" primary key,
    -- Null until all of them are written.
    chunks int,
    used_at timestamptz not null default now()
);

create table levada.pack_chunks (
    version text collate "C" references levada.packs on delete cascade,
    number int,
    data bytea not null,
    primary key (version, number)
);

-- `at` is in nanoseconds since 1970. An entry that is sent twice has the same `digest`.
create table levada.audit (at bigint, digest bytea, sealed bytea not null, primary key (at, digest));

-- How far each workflow's schedules have fired. `since` keeps a former coordinator out.
create table levada.timetables (
    workflow text primary key,
    since bigint not null,
    tables text not null
);

-- When the next token of each slow `rate` is due.
create table levada.rates (
    workflow text,
    function text,
    next_at timestamptz not null,
    primary key (workflow, function)
);
