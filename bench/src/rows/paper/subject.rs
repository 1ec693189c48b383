//! The workflows of the experiments: two examples with their real code, and imported stand-ins.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use levada_workflow::{FILE_NAME, Workflow};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use super::Lab;
use super::tasks::{self, Task};
use crate::rig::{Api, Cluster, Variant};

const BOUNDARY: &str = "7d1f0c5e9b3a48e6a2c4";
const VIDEO_SECONDS: usize = 4;

pub struct Subject {
    pub name: String,
    pub folder: Variant,
    /// Empty unless they are stand-ins.
    pub tasks: Vec<Task>,
    calls: usize,
    /// Of the request's form, each with its `Content-Disposition`.
    parts: Vec<(String, Vec<u8>)>,
    check: fn(&[u8]) -> Result<()>,
}

impl Subject {
    pub fn word_count(lab: &Lab) -> Result<Self> {
        let book = |entry: std::io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok((
                format!("name=\"books[]\"; filename={:?}", entry.file_name()),
                fs::read(entry.path())?,
            ))
        };
        let books =
            fs::read_dir(lab.corpus.join("books"))?.map(book).collect::<Result<Vec<_>>>()?;
        let check = |output: &[u8]| {
            let counts: Value = serde_json::from_slice(output)?;
            let found = [&counts["distinct"], &counts["words"], &counts["top"]["the"]];
            ensure!(found == [22_719, 625_073, 29_743], "wrong result: {counts}");
            Ok(())
        };
        Self::example("wordcount", books.len() + 1, books, check)
    }

    /// 23 MB of raw video, in pieces of a second.
    pub fn video() -> Result<Self> {
        let source = format!("testsrc=size=320x240:rate=25:duration={VIDEO_SECONDS}");
        let mut ffmpeg = Command::new("ffmpeg");
        ffmpeg.args([
            "-f", "lavfi", "-i", &source, "-c:v", "rawvideo", "-pix_fmt", "bgr24", "-f", "nut", "-",
        ]);
        let parts = vec![
            ("name=\"input\"".into(), br#"{"seconds": 1, "height": 120}"#.into()),
            ("name=\"video\"; filename=\"in.nut\"".into(), output_of(&mut ffmpeg)?),
        ];
        Self::example("video", VIDEO_SECONDS + 2, parts, |output| {
            let mut file = NamedTempFile::new()?;
            file.write_all(output)?;
            let mut probe = Command::new("ffprobe");
            probe.args([
                "-count_packets",
                "-show_entries",
                "stream=height,nb_read_packets",
                "-of",
                "csv=p=0",
            ]);
            let found = String::from_utf8(output_of(probe.arg(file.path()))?)?;
            ensure!(found.trim() == format!("120,{}", 25 * VIDEO_SECONDS), "wrong result: {found}");
            Ok(())
        })
    }

    fn example(
        name: &str,
        calls: usize,
        parts: Vec<(String, Vec<u8>)>,
        check: fn(&[u8]) -> Result<()>,
    ) -> Result<Self> {
        let folder =
            Variant::of(Path::new(crate::SOURCES).join("../examples").join(name), |file| {
                (file["durability"], file["output"]) = ("none".into(), "${ merge }".into());
            })?;
        Ok(Self { name: name.into(), folder, tasks: Vec::new(), calls, parts, check })
    }

    /// Its times are scaled so that its critical path takes that long.
    pub fn stand_ins(
        lab: &Lab,
        source: &str,
        critical_seconds: f64,
        size_scale: f64,
    ) -> Result<Self> {
        let (_, whole) = import(lab, source, 1.0, 0.0)?;
        let time_scale = critical_seconds / tasks::critical_seconds(&whole);
        let (imported, tasks) = import(lab, source, time_scale, size_scale)?;
        let name = Path::new(source).file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let folder = Variant::of(imported.path(), |file| {
            (file["name"], file["durability"], file["output"]) =
                (json!(name), "none".into(), "done".into());
        })?;
        let check = |output: &[u8]| {
            ensure!(output == b"\"done\"", "wrong result: {}", String::from_utf8_lossy(output));
            Ok(())
        };
        Ok(Self {
            name,
            folder,
            calls: tasks.len(),
            tasks,
            parts: vec![("name=\"input\"".into(), b"{}".into())],
            check,
        })
    }

    /// With the default durability.
    pub fn by_default(&self) -> Result<Variant> {
        Variant::of(self.folder.path(), |file| {
            _ = file.as_object_mut().map(|file| file.remove("durability"))
        })
    }

    /// With no estimates, its first plan is by hash.
    pub fn without_estimates(&self) -> Result<Variant> {
        let strip = |step: &mut Value| _ = step.as_object_mut().map(|step| step.remove("estimate"));
        Variant::of(self.folder.path(), |file| each_call(file, &strip))
    }

    /// For each cluster, how many milliseconds each of its runs took.
    pub fn take_turns<const N: usize>(
        &self,
        clusters: [&Cluster; N],
        runs: usize,
    ) -> Result<[Vec<f64>; N]> {
        let label = format!("workflow=\"{}\"", self.name);
        let calls = |cluster: &Cluster| cluster.metric_with("step_duration_seconds_count", &label);
        let before = clusters.into_iter().map(calls).collect::<Result<Vec<_>>>()?;
        let mut times = [const { Vec::new() }; N];
        for _ in 0..runs {
            for (cluster, times) in clusters.iter().zip(&mut times) {
                times.push(self.run_ms(cluster.api()).context(self.name.clone())?);
            }
        }
        // A stand-in's value says nothing, so its calls are counted.
        for (cluster, before) in clusters.into_iter().zip(before) {
            let made = calls(cluster)? - before;
            ensure!(
                made >= (runs * self.calls) as f64,
                "{runs} runs of {} made {made} calls",
                self.name
            );
        }
        Ok(times)
    }

    pub fn run_ms(&self, api: &Api) -> Result<f64> {
        let mut form = Vec::new();
        for (disposition, data) in &self.parts {
            write!(form, "--{BOUNDARY}\r\nContent-Disposition: form-data; {disposition}\r\n\r\n")?;
            form.write_all(data).and_then(|()| form.write_all(b"\r\n"))?;
        }
        write!(form, "--{BOUNDARY}--\r\n")?;
        let path = format!("/v1/workflows/{}/invoke", self.name);
        let request =
            api.request("POST", &path, &format!("multipart/form-data; boundary={BOUNDARY}"), &form);
        let mut connection = api.connect()?;
        let began = Instant::now();
        let output = connection.exchange(&request)?;
        let took = began.elapsed();
        (self.check)(&output)?;
        Ok(took.as_secs_f64() * 1e3)
    }
}

pub fn each_call(value: &mut Value, edit: &dyn Fn(&mut Value)) {
    match value {
        Value::Object(map) if map.contains_key("call") => edit(value),
        Value::Object(map) => map.values_mut().for_each(|inner| each_call(inner, edit)),
        Value::Array(items) => items.iter_mut().for_each(|inner| each_call(inner, edit)),
        _ => {}
    }
}

fn import(
    lab: &Lab,
    source: &str,
    time_scale: f64,
    size_scale: f64,
) -> Result<(TempDir, Vec<Task>)> {
    let (out, source) = (TempDir::new()?, lab.corpus.join(source));
    let joined = (size_scale > 0.0 && source.is_dir()).then(|| with_data_edges(&source));
    let joined = joined.transpose()?;
    let mut import = lab.levada.command(out.path());
    import.arg("import").arg(joined.as_ref().map_or(&*source, TempDir::path));
    import.arg("--out").arg(out.path());
    import.args([format!("--time-scale={time_scale}"), format!("--size-scale={size_scale}")]);
    output_of(&mut import)?;
    let yaml = fs::read_to_string(out.path().join(FILE_NAME))?;
    Ok((out, tasks::of(&Workflow::parse(&yaml, FILE_NAME.as_ref())?.graph)))
}

/// FaaSFlow's generated workflows say that every input is the run's, even one that an earlier task
/// writes. As they stand, no step would read from another.
fn with_data_edges(source: &Path) -> Result<TempDir> {
    let copy = TempDir::new()?;
    for name in ["flat_workflow.yaml", "function_info.yaml"] {
        let text = fs::read_to_string(source.join(name))?;
        fs::write(copy.path().join(name), text.replace("function: INPUT", "function: ANY"))?;
    }
    Ok(copy)
}

fn output_of(command: &mut Command) -> Result<Vec<u8>> {
    let ended = command.output().with_context(|| format!("{command:?}"))?;
    ensure!(ended.status.success(), "{command:?}: {}", String::from_utf8_lossy(&ended.stderr));
    Ok(ended.stdout)
}
