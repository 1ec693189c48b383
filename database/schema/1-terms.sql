-- Terms, their leases, and the taking over of runs whose term has ended.

create table levada.terms (
    id bigint primary key,
    node int,
    -- The number of the last batch that was applied, and which of its commits were refused.
    batch bigint not null default 0,
    refused int[] not null default '{}',
    ended_at timestamptz,
    -- How many runs it held when it ended, and whether all of them have been claimed.
    runs_left bigint not null default 0,
    is_empty bool not null default false
) with (fillfactor = 10);
insert into levada.terms (id, ended_at) values (0, now());

-- Apart from the terms, so that a renewal never waits for a batch.
create table levada.leases (
    term bigint primary key,
    expires_at timestamptz not null,
    takes_over bool not null default false
) with (fillfactor = 10);

create view levada.vacant_terms as
    select id from levada.terms where ended_at is not null and not is_empty;

-- The large values that no slot names, and that no commit will.
create view levada.unused_values as
    select id from levada.large_values v
    where not exists (select from levada.slots where large = v.id) and (
        term is null or not exists (select from levada.leases where term = v.term)
    );

-- The fence. It takes a term's next batch, and keeps the term from ending until the transaction
-- does. Returns false if that batch has been applied before.
create function levada.advance(own bigint, number bigint) returns bool language plpgsql as $$
declare
    known levada.terms;
begin
    update levada.terms set batch = number, refused = '{}'
    where id = own and ended_at is null and batch = number - 1;
    if found then
        return true;
    end if;
    -- A repeat writes too, so that its answer waits for the standby as the first one did.
    update levada.terms set batch = batch where id = own returning * into known;
    if not found or known.batch < number - 1 then
        raise 'the database has gone back in time' using errcode = 'LV002';
    elsif known.ended_at is not null then
        raise 'the term has ended' using errcode = 'LV001';
    end if;
    return false;
end $$;

-- Renews a lease. With `ends_others`, it also ends the terms whose leases have run out.
create function levada.renew(
    own bigint, seconds float8, is_willing bool, ends_others bool,
    out is_live bool, out last_batch bigint, out has_orphans bool
) language plpgsql as $$
declare
    lapsed bigint;
begin
    update levada.leases
    set expires_at = greatest(expires_at, now() + make_interval(secs => seconds)), takes_over = is_willing
    where term = own;
    is_live := found;
    select batch into last_batch from levada.terms where id = own;
    for lapsed in
        select t.id from levada.leases l join levada.terms t on t.id = l.term
        where is_live and ends_others and l.expires_at < now()
        for update skip locked
    loop
        delete from levada.leases where term = lapsed;
        update levada.terms
        set ended_at = now(), runs_left = (select count(*) from levada.runs where term = lapsed)
        where id = lapsed;
    end loop;
    has_orphans := exists (
        select from levada.vacant_terms t, lateral (select from levada.runs where term = t.id limit 1) r
    );
end $$;

-- Gives a term runs whose own term has ended: up to `most` of them, each with its descendants.
-- With `is_shared` it takes only its share among the homes that take over.
create function levada.claim(own bigint, number bigint, most int, is_shared bool)
returns table (run bytea, run_head text) language plpgsql as $$
declare
    homes bigint := 1;
    rank bigint := 0;
begin
    if levada.advance(own, number) then
        if is_shared then
            select count(*) + 1, count(*) filter (where term < own) into homes, rank
            from levada.leases where takes_over and expires_at > now() and term <> own;
        end if;
        with recursive roots as (
            select r.id, r.term from levada.runs r
            where r.term = any (array(select id from levada.vacant_terms))
                and (hashtext(r.id::text) & 2147483647) % homes = rank
                and not exists (select from levada.runs p where p.id = r.parent and p.term = r.term)
            limit most for update skip locked
        ), family as (
            select id, term from roots
            union all
            select c.id, c.term from family f join levada.runs c on c.parent = f.id and c.term = f.term
        )
        update levada.runs r set term = own, claimed_in = number
        from family f where r.id = f.id and r.term = f.term;
    end if;
    return query select id, head from levada.runs where term = own and claimed_in = number;
end $$;

-- Ends the move of a node's journal, and gives its unfinished runs to that node's term.
create function levada.claim_journal(own bigint, number bigint)
returns table (run bytea, run_head text) language plpgsql as $$
declare
    home int := (select node from levada.terms where id = own);
begin
    if levada.advance(own, number) then
        insert into levada.moved_in values (home) on conflict do nothing;
        update levada.runs set term = own, claimed_in = number where term = -1 - home;
    end if;
    return query select id, head from levada.runs where term = own and claimed_in = number;
end $$;
