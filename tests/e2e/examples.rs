use levada_rig::Containerd;
use serde_json::json;

use crate::harness::{Books, Finish, User, built, corpus, has_program, repository};

fn count_words(user: &User, runtime: &str) {
    let books = Books::write(user);
    user.copy_in(&repository().join("examples/wordcount"), "wordcount");
    for nodes in [1, 3] {
        let command =
            format!("run wordcount --file books=books --nodes {nodes} --runtime {runtime}");
        books.assert_counted(&user.levada(&command).json());
        assert!(user.left_nothing());
    }
}

#[test]
fn word_count_in_processes_needs_no_root() {
    count_words(&User::not_root(), "process");
}

#[test]
fn word_count_in_containers() {
    let Some(containerd) = Containerd::start_online() else { return };
    count_words(&User::with(&containerd), "containerd");
    assert_eq!([containerd.leftovers(), containerd.traces()].concat(), [""; 0]);
}

#[test]
fn word_count_of_the_corpus_gives_its_known_totals() {
    let Some(books) = corpus("books") else { return };
    let user = User::new();
    user.copy_in(&books, "books");
    user.copy_in(&repository().join("examples/wordcount"), "wordcount");
    let counts = user.levada("run wordcount --file books=books --nodes 3").json();
    let found = [&counts["distinct"], &counts["words"], &counts["top"]["the"]];
    assert_eq!(found, [22_719, 625_073, 29_743]);
}

#[test]
fn the_traffic_report_is_the_same_however_it_is_cut_up() {
    let user = User::new();
    user.copy_in(&repository().join("examples/traffic"), "traffic");
    let report =
        |options| user.levada(&format!("run traffic --file logs=traffic/logs {options}")).json();
    let whole = report("");
    assert_eq!((&whole["requests"], &whole["skipped_files"]), (&json!(124), &json!(["notes.txt"])));
    assert_eq!(report(r#"--nodes 3 --input {"chunk_rows":7}"#), whole);
}

#[test]
fn random_workflows_agree_with_the_interpreter_on_real_agents() {
    let user = User::new();
    // The first 30, and each later one that meets something new.
    let mut met = std::collections::BTreeSet::new();
    let is_wanted = |seed: &u64| {
        let known = met.len();
        met.extend(levada_model::case(*seed).met);
        *seed < 30 || met.len() > known
    };
    let seeds: Vec<u64> = (0..1000).filter(is_wanted).collect();
    for &seed in &seeds {
        user.write(&format!("seed{seed}/levada.yaml"), levada_model::case(seed).yaml);
        user.write(&format!("seed{seed}/model.py"), levada_model::PYTHON);
    }
    let folders: String = seeds.iter().map(|seed| format!(" seed{seed}")).collect();
    user.write("child/levada.yaml", levada_model::CHILD);
    user.write("child/model.py", levada_model::PYTHON);
    let (_dev, api) = user.dev(&format!("--nodes 3 child{folders}"));
    let agents = api.agents();
    for seed in seeds {
        let case = levada_model::case(seed);
        let run =
            agents[seed as usize % 3].post(&format!("/v1/workflows/seed{seed}/runs"), &case.input);
        let path = format!("/v1/runs/{}", run.json(202)["id"].as_str().unwrap());
        for signal in &case.signals {
            api.post(&format!("{path}/signals/{signal}"), &json!(levada_model::PAYLOAD));
        }
        let run = api.get(&format!("{path}?wait=true")).json(200);
        match case.output {
            Some(output) => {
                assert_eq!(run["status"], "succeeded", "seed {seed}: {run}");
                assert_eq!(run["output"].to_string(), output.to_string(), "seed {seed}");
            }
            None => {
                let kind = run["error"]["kind"].as_str();
                assert!(matches!(kind, Some("failed" | "timeout")), "seed {seed}: {run}");
            }
        }
    }
    assert_eq!(met.len(), levada_model::AWKWARD_THINGS, "the sample met only {met:?}");
    crate::harness::eventually("no state", || {
        (api.total("engine_entries", &[]) == 0.0).then_some(())
    });
}

#[test]
fn thumbnails_are_made_of_the_files_that_are_pictures() {
    let user = User::new();
    user.copy_in(&repository().join("examples/thumbnails"), "thumbnails");
    user.write(
        "photos/wide é.ppm",
        [&b"P6 800 400 255\n"[..], &[200, 100, 0].repeat(800 * 400)].concat(),
    );
    user.write("photos/notes.txt", "no picture");
    let output = user.levada("run thumbnails --file photos=photos --save out --nodes 2").json();
    assert_eq!(output["thumbnails"][0]["colour"], "#c86400");
    assert_eq!(
        output["skipped"],
        json!([{"name": "notes.txt", "problem": "UnidentifiedImageError"}])
    );
    assert!(
        std::fs::read(user.path("out/thumbnails/wide é.ppm.jpg")).unwrap().starts_with(b"\xff\xd8")
    );
}

#[test]
fn ffmpeg_reads_and_writes_videos_larger_than_its_memory() {
    const MEMORY: u64 = 160 << 20;
    if !has_program("ffmpeg") {
        return;
    }
    let user = User::new();
    user.copy_in(&repository().join("examples/video"), "video");
    let yaml = std::fs::read_to_string(user.path("video/levada.yaml")).unwrap();
    user.write(
        "video/levada.yaml",
        yaml.replace("memory: 512Mi", &format!("memory: {}Mi", MEMORY >> 20)),
    );
    let make = "-loglevel error -f lavfi -i testsrc=size=640x480:rate=25:duration=10 -f lavfi -i sine=duration=10 -c:v rawvideo -pix_fmt bgr24 in.nut";
    user.command("ffmpeg").args(make.split(' ')).ends_with(0);
    assert!(std::fs::metadata(user.path("in.nut")).unwrap().len() > MEMORY * 5 / 4);
    // The first piece alone is larger than that.
    user.levada(
        r#"run video --file video=in.nut --input {"seconds":8,"height":120} --save out --nodes 2"#,
    )
    .ends_with(0);
    let probe = "-loglevel error -count_packets -show_entries stream=codec_name,height,nb_read_packets -of json out/video.mp4";
    let streams = user.command("ffprobe").args(probe.split(' ')).json()["streams"].take();
    assert_eq!(
        [&streams[0]["height"], &streams[0]["nb_read_packets"], &streams[1]["codec_name"]],
        [&json!(120), &json!("250"), &json!("aac")]
    );
}

#[test]
fn an_order_that_was_refunded_is_charged_again_before_a_redrive_ships_it() {
    let user = User::new();
    user.copy_in(&repository().join("examples/order"), "order");
    let (_dev, api) = user.dev_with(user.levada("dev order --nodes 2").env("HOME", user.path("")));
    let ledger = |run: &str| {
        let query = "import sqlite3, sys; print(*sqlite3.connect('levada-orders.db').execute(
            'SELECT what, cast(amount AS int) FROM entries WHERE run = ? ORDER BY rowid', sys.argv[1:]))";
        user.command("python3").args(["-c", query, run]).ends_with(0).0.trim().to_owned()
    };
    let run = user
        .levada(r#"invoke order --detach --input {"item":"kettle","price":250}"#)
        .ends_with(0)
        .0;
    let run = run.trim();
    let decide = |approved| {
        user.levada(&format!(r#"signal {run} approval {{"approved":{approved}}}"#)).ends_with(0)
    };
    decide(false);
    assert_eq!(
        user.levada(&format!("show {run} --wait --json")).json()["error"]["type"],
        "Refused"
    );
    user.levada(&format!("redrive {run} --detach")).ends_with(0);
    decide(true);
    assert_eq!(
        user.levada(&format!("show {run} --wait --json")).json()["output"]["shipped"],
        "kettle"
    );
    assert_eq!(ledger(run), "('charge', 250) ('refund', -250) ('charge', 250) ('ship', 0)");
    let unshipped = api.run("order", &json!({"item": "unicorn", "price": 5}));
    assert_eq!(ledger(unshipped["id"].as_str().unwrap()), "('charge', 5) ('refund', -5)");
}

#[test]
fn python_rust_and_a_shell_script_work_together() {
    if !has_program("jq") {
        return;
    }
    let user = User::new();
    user.copy_in(&repository().join("examples/polyglot"), "polyglot");
    user.program("polyglot/bin/polyglot", std::fs::read(built("polyglot")).unwrap());
    let addresses =
        |count| (0..count).map(|n| format!("user{}@example.com\n", n % 20_000)).collect::<String>();
    user.write("addresses", addresses(50_000).to_uppercase().replace('\n', ",\r\n"));
    let output = user.levada("run polyglot --file addresses=addresses --save out --nodes 3").json();
    assert_eq!([&output["kept"], &output["dropped"]], [20_000, 30_000]);
    assert!(user.command("zcat").arg("out/addresses.gz").ends_with(0).0 == addresses(20_000));
}

#[test]
fn documents_are_embedded_in_batches_and_summarised_by_an_api_that_refuses_each_at_first() {
    let api = "
import http.server, time
seen = set()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers['Content-Length']))
        time.sleep(0.2)
        self.send_response(200 if text in seen else seen.add(text) or 429)
        self.send_header('Retry-After', '1')
        self.end_headers()
        self.wfile.write(text.upper())
http.server.ThreadingHTTPServer.request_queue_size = 100
server = http.server.ThreadingHTTPServer(('127.0.0.1', 0), Handler)
print('port', server.server_port, flush=True)
server.serve_forever()";
    let user = User::new();
    let mut server = user.spawn(user.command("python3").args(["-c", api]));
    let url = format!("http://127.0.0.1:{}", server.wait_for("port ").trim());
    user.copy_in(&repository().join("examples/documents"), "documents");
    (0..70).for_each(|n| user.write(&format!("texts/{n:02}"), format!("t{0} u{0} v{n}", n / 2)));
    let mut run = user.levada("run documents --file documents=texts --save out --nodes 2");
    let output = run.env("API_URL", url).env("NO_PROXY", "127.0.0.1").json();
    for n in 0..70 {
        let (name, nearest) = (format!("{n:02}"), format!("{:02}", n ^ 1));
        let summary = format!("T{0} U{0} V{n}", n / 2);
        let wanted = json!({"name": name, "summary": summary, "nearest": nearest});
        assert_eq!(output["documents"][n], wanted);
    }
    assert_eq!(output["vectors"]["shape"], json!([70, 128]));
    assert!(user.path("out/vectors.npy").exists());
}

#[test]
fn the_etl_leaves_out_a_bad_file_and_raises_the_alarm_for_two() {
    let user = User::new();
    user.copy_in(&repository().join("examples/etl"), "etl");
    let output = user.levada("run etl --save out --nodes 2").json();
    assert_eq!([&output["revenue"], &output["skipped"][0]["file"]], ["86.49", "faro.csv"]);
    assert!(std::fs::read(user.path("out/days.arrow")).unwrap().starts_with(b"ARROW1"));
    user.write("etl/inbox/porto.csv", "");
    crate::harness::assert_says(&user.levada("run etl").fails(1), &["[alert]", "`tolerate`"]);
}
