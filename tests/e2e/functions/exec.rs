use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Finish, User, assert_says, eventually, in_both_runtimes};

const SCRIPT: &str = r#"#!/bin/sh
input=$(cat)
case $input in
*'"echo"'*) printf '%s' "$input" ;;
*'"quiet"'*) ;;
*'"fail"'*) echo first >&2; echo 'no lück' >&2; exit 3 ;;
*'"chatter"'*) echo hello ;;
*'"flood"'*) yes ;;
*'"hang"'*) sleep 600 ;;
*'"grow"'*) exec python3 -c 'b"x" * (200 << 20)' ;;
*'"link"'*) ln -s /etc/passwd "$LEVADA_FILES/link"; echo "\"$LEVADA_FILES/link\"" ;;
*) printf '["%s", "%s", "%s", "%s"]' "$1" "$LEVADA_STEP" "$(ls -A "$TMPDIR" | wc -l)" "$(cat /placed/here)"; touch "$TMPDIR/x" ;;
esac
"#;

const YAML: &str = "functions:
  f: {command: [./script.sh, 'a b;$x'], memory: 128Mi, timeout: 10s, grace: 0, files: {/placed/here: note.txt}}
steps: [{call: f, with: '${ input }'}]";

#[test]
fn any_program_takes_json_and_files_and_fails_clearly() {
    in_both_runtimes(|user, runtime| {
        user.workflow("job", YAML, "");
        user.write("job/note.txt", "noted");
        user.program("job/script.sh", SCRIPT);
        let (_dev, api) = user.dev(&format!("job --runtime {runtime}"));
        let (ends, fails) = (
            |how| api.output("job", &json!({"how": how})),
            |how| api.error("job", &json!({"how": how})),
        );
        let text = json!({"how": "echo", "é": [1.5, u64::MAX, {"$blob": "0"}, "/tmp/x", "x".repeat(300_000)]});
        assert_eq!(api.output("job", &text), text);
        assert_eq!(ends("quiet"), json!(null));
        (0..2).for_each(|_| assert_eq!(ends("other"), json!(["a b;$x", "f", "1", "noted"])));
        assert!(!std::fs::exists("/placed").unwrap());

        let bytes: Vec<u8> = (0..3_000_000u32).map(|n| (n % 251) as u8).collect();
        user.write("large", &bytes);
        let mut invoke =
            user.levada(r#"invoke job --input {"how":"echo"} --file data=large --save out"#);
        invoke.ends_with(0);
        assert!(std::fs::read(user.path("out/data")).unwrap() == bytes);

        let error = fails("fail");
        assert_eq!(error["message"], "the command exited with status 3: no lück");
        assert_eq!(
            (&error["data"], &error["trace"]),
            (&json!({"status": 3}), &json!("first\nno lück\n"))
        );
        for (how, said) in [
            ("chatter", "one JSON value"),
            ("flood", "more than 64 MiB"),
            ("link", "cannot return the file `link`"),
        ] {
            assert_says(fails(how)["message"].as_str().unwrap(), &[said]);
        }
        assert_eq!(fails("hang")["kind"], "timeout");
        if runtime == "containerd" {
            assert_eq!(fails("grow")["kind"], "out_of_memory");
        }
        assert_eq!(ends("quiet"), json!(null));
    });
}

#[test]
fn a_program_that_cannot_run_is_refused_with_the_cause() {
    let cluster = Cluster::start(1, "", "");
    let user = &cluster.user;
    user.workflow("job", "functions: {f: {command: [./run.sh]}}\nsteps: [{call: f}]", "");
    assert_says(&user.levada("validate job").fails(2), &["cannot read ./run.sh"]);
    user.write("job/run.sh", "#!/bin/sh\n");
    assert_says(&user.levada("validate job").fails(2), &["chmod +x"]);
    for (text, cause) in
        [("#!/bin/sh\r\necho 1\r\n", "CRLF"), ("\u{feff}#!/bin/sh\n", "byte order mark")]
    {
        user.program("job/run.sh", text);
        assert_says(&user.levada("validate job").fails(2), &[cause]);
    }
    user.workflow("job", "functions: {f: {command: [no-such-program]}}\nsteps: [{call: f}]", "");
    assert_says(&cluster.levada("deploy job").fails(1), &["cannot find `no-such-program`"]);
}

#[test]
fn a_program_ends_with_its_agent_even_without_cgroups() {
    let user = User::not_root();
    user.workflow(
        "job",
        "functions: {f: {command: [sh, -c, 'sleep 601; :']}}\nsteps: [{call: f}]",
        "",
    );
    let run = user.spawn(&mut user.levada("run job"));
    eventually("the program", || (user.pids_of("sleep 601").len() == 2).then_some(()));
    run.signal(Signal::KILL);
    eventually("its end", || user.left_nothing().then_some(()));
}
