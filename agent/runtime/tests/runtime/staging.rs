use std::os::unix::fs::symlink;

use levada_rig::Containerd;
use levada_runtime::Exit;

use crate::fixture::{Fixture, assert_says, listen, set_mode, write};

#[tokio::test]
async fn a_private_folder_becomes_readable_without_its_clutter() {
    let Some(rig) = Containerd::start() else { return };
    let fixture = Fixture::for_containers(&rig, "test").await;
    let folder = fixture.dir.path().join("my café");
    write(&folder.join("lib/tool"), "#!/bin/sh\necho tool ran", 0o700);
    write(&fixture.dir.path().join("outside"), "from outside", 0o600);
    for file in ["flow.py", ".git/HEAD", "lib/__pycache__/a.pyc", "env/pyvenv.cfg"] {
        write(&folder.join(file), "", 0o600);
    }
    for (target, link) in [("../outside", "linked"), ("lib", "alias"), ("nowhere", "dangling")] {
        symlink(target, folder.join(link)).unwrap();
    }
    let _socket = listen(&folder);
    set_mode(&folder.join("lib"), 0o700);
    set_mode(&folder, 0o700);

    let script = "print(*sorted(os.listdir()), os.listdir('lib'))
print(open('linked').read(), os.access('flow.py', os.X_OK), flush=True)
subprocess.run('alias/tool')";
    let (mut launch, _listener) = fixture.launch("reads", script);
    launch.folder = fixture.runtime.stage(&folder, &folder.join("copy")).await.unwrap();
    let expected = "alias flow.py lib linked ['tool']\nfrom outside False\ntool ran\n";
    assert_eq!(fixture.finish(&launch).await, (Exit::Code(0), expected.into()));

    let error = fixture.runtime.stage(&folder.join("absent"), &folder.join("copy-2")).await;
    assert_says(error.unwrap_err(), &["absent", "No such file"]);
}
