//! An HTTPS front for a server on loopback, with a certificate of its own and a token service.

use super::{Daemon, User};

/// It passes on each request that has the token `granted`. That is given for the refresh token
/// `identity`.
const SCRIPT: &str = r#"
import http.server, json, ssl, sys, urllib.error, urllib.parse, urllib.request

class Front(http.server.BaseHTTPRequestHandler):
    def answer(self, status, body, headers={}):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        form = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        if form["grant_type"] == ["refresh_token"] and form["refresh_token"] == ["identity"]:
            return self.answer(200, json.dumps({"access_token": "granted"}).encode())
        self.answer(400, json.dumps({"error_description": "that login has expired"}).encode())

    def do_GET(self):
        if self.headers["Authorization"] != "Bearer granted":
            realm = f"https://{self.headers['Host']}/token"
            return self.answer(401, b"", {"WWW-Authenticate": f'Bearer realm="{realm}",service="a"'})
        request = urllib.request.Request(sys.argv[1] + self.path, headers={"Accept": self.headers["Accept"]})
        self.answer(200, urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read())

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Front)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("front.crt", "front.key")
server.socket = tls.wrap_socket(server.socket, server_side=True)
print("port", server.server_port, flush=True)
server.serve_forever()
"#;

pub struct Front {
    /// Its host and port. Its certificate is the user's `front.crt`.
    pub address: String,
    _server: Daemon,
}

impl Front {
    pub fn start(user: &User, server_url: &str) -> Self {
        let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        user.write("front.crt", own.cert.pem());
        user.write("front.key", own.signing_key.serialize_pem());
        let mut server = user.spawn(user.command("python3").args(["-c", SCRIPT, server_url]));
        Self { address: format!("127.0.0.1:{}", server.wait_for("port ")), _server: server }
    }
}
