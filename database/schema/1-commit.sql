-- A batch of commits, in one statement.

-- One commit. Without a `head`, it has only an `id`, a `condition` and what that needs.
create type levada.run_commit as (
    id bytea,
    condition text,
    ended_redrives bigint,
    is_whole bool,
    workflow text,
    version text,
    status text,
    redrives bigint,
    key text,
    parent bytea,
    child_name text,
    created_at bigint,
    ended_at bigint,
    expires_at bigint,
    is_key_only bool,
    bytes bigint,
    head text,
    queue text,
    entry bigint,
    -- Set only for a run from a journal.
    place bigint,
    -- The commit is refused if its queue has this many other runs.
    skips_from bigint
);

-- Adds a run's row, unless its id or its key is taken.
create function levada.add_run(c levada.run_commit, holder bigint) returns bool language plpgsql as $$
begin
    insert into levada.runs values (
        c.id, holder, null, c.workflow, c.version, c.status, c.redrives, c.key, c.parent, c.child_name,
        c.created_at, c.ended_at, c.expires_at, c.is_key_only, c.bytes, c.head, c.queue, c.entry,
        case when c.queue is not null then coalesce(c.place, nextval('levada.places')) end
    ) on conflict do nothing;
    return found;
end $$;

-- Adds a run from a node's journal, or lets that node go on adding its slots.
create function levada.import_run(c levada.run_commit, own bigint) returns bool language plpgsql as $$
declare
    importer bigint := (select -1 - node from levada.terms where id = own);
begin
    -- Another node may have had only the run's key.
    delete from levada.runs where id = c.id and is_key_only and not c.is_key_only;
    -- A key that was used again after it had expired belongs to the later run.
    update levada.runs set key = null
    where key = c.key and workflow = c.workflow and created_at < c.created_at;
    if exists (select from levada.runs where key = c.key and workflow = c.workflow) then
        c.key := null;
    end if;
    if levada.add_run(c, case when not c.is_whole or c.ended_at is null then importer end) then
        return true;
    end if;
    update levada.runs
    set term = case when not c.is_whole or c.ended_at is null then importer end, bytes = bytes + c.bytes
    where id = c.id and term = importer;
    return found;
end $$;

-- Checks a commit's condition, and writes its head. Returns false if the commit is refused.
create function levada.commit_run(c levada.run_commit, own bigint) returns bool language plpgsql as $$
declare
    holder bigint := case when c.ended_at is null then own end;
begin
    if c.skips_from is not null then
        perform from levada.runs where queue = c.queue and id <> c.id offset c.skips_from - 1 limit 1;
        if found then
            return false;
        end if;
    end if;
    if c.condition = 'import' then
        return levada.import_run(c, own);
    elsif c.condition = 'release' then
        update levada.runs set term = 0 where id = c.id and term = own;
        return found;
    elsif c.condition = 'new' and c.head is not null then
        if levada.add_run(c, holder) then
            return true;
        end if;
    end if;
    if c.condition = 'ended' then
        perform from levada.runs
        where id = c.id and term is null and redrives = c.ended_redrives and not is_key_only
        for update;
    else
        -- By its id alone, so that no plan goes through all the runs of the term.
        perform from (select term from levada.runs where id = c.id limit 1) run where term = own;
    end if;
    if not found or c.head is null then
        return found;
    end if;
    if c.status in ('failed', 'cancelled') then
        c.bytes := c.bytes + (select coalesce(sum(length), 0) from levada.slots where run = c.id);
    elsif c.status = 'succeeded' then
        -- Its input stays if it is small.
        c.bytes := c.bytes + coalesce(
            (select length from levada.slots where run = c.id and slot = '\x02' and length <= 131072), 0
        );
    end if;
    update levada.runs
    set term = holder, claimed_in = null, version = c.version, status = c.status, redrives = c.redrives,
        ended_at = c.ended_at, expires_at = c.expires_at, bytes = c.bytes, head = c.head,
        queue = c.queue, entry = c.entry,
        place = case when entry = c.entry then place when c.queue is not null then nextval('levada.places') end
    where id = c.id;
    return true;
end $$;

-- Applies a batch once, and returns the positions of the commits that it has refused. The arrays
-- list the changes to slots, each with the position of its commit. `joins_queues` is true if any
-- commit adds an entry to a queue.
create function levada.commit_batch(
    own bigint, number bigint, commits text, joins_queues bool,
    positions int[], runs bytea[], actions text[], slots bytea[], data bytea[], larges bigint[], lengths bigint[]
) returns int[] language plpgsql as $$
#variable_conflict use_column
declare
    c levada.run_commit;
    change record;
    position_in_batch int := 0;
    refusals int[] := '{}';
begin
    if not levada.advance(own, number) then
        return (select refused from levada.terms where id = own);
    end if;
    if joins_queues then
        -- Entries must become visible in the order of their places. One lock for all queues cannot deadlock.
        perform pg_advisory_xact_lock('levada.places'::regclass::oid::bigint);
    end if;
    for c in select * from json_populate_recordset(null::levada.run_commit, commits::json) loop
        if not levada.commit_run(c, own) then
            refusals := refusals || position_in_batch;
        end if;
        position_in_batch := position_in_batch + 1;
    end loop;
    for change in
        select * from unnest(positions, runs, actions, slots, commit_batch.data, larges, lengths)
            as listed (commit, run, action, slot, bytes, large, length)
    loop
        if change.large is not null then
            update levada.large_values set term = null
            where id = change.large
                and change.length = (select sum(octet_length(data)) from levada.chunks where value = change.large);
            if not found then
                raise 'the database has gone back in time' using errcode = 'LV002';
            end if;
        end if;
        continue when change.commit = any (refusals);
        case change.action
        when 'put' then
            insert into levada.slots values (change.run, change.slot, change.bytes, change.large, change.length)
            on conflict (run, slot) do update
            set data = excluded.data, large = excluded.large, length = excluded.length;
        when 'clear' then
            delete from levada.slots where run = change.run and slot = change.slot;
        when 'clear from' then
            delete from levada.slots where run = change.run and slot >= change.slot;
        when 'move' then
            -- `bytes` names the slot that it moves to.
            with taken as (
                delete from levada.slots
                where run = change.run and slot = change.slot and slot <> change.bytes returning *
            )
            insert into levada.slots select run, change.bytes, data, large, length from taken
            on conflict (run, slot) do update
            set data = excluded.data, large = excluded.large, length = excluded.length;
        end case;
    end loop;
    if refusals <> '{}' then
        update levada.terms set refused = refusals where id = own;
    end if;
    return refusals;
end $$;
