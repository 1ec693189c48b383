//! A handler as it would be written for AWS Lambda.

use lambda_runtime::{Diagnostic, Error, LambdaEvent, service_fn};
use serde_json::{Value, json};

async fn handle(LambdaEvent { payload, context }: LambdaEvent<Value>) -> Result<Value, Diagnostic> {
    match payload["how"].as_str() {
        Some("fail") => {
            Err(Diagnostic { error_type: "KeyError".into(), error_message: "'é'".into() })
        }
        Some("exit") => std::process::exit(3),
        Some("hang") => std::future::pending().await,
        _ => {
            let left = context.deadline().duration_since(std::time::SystemTime::now());
            let (id, name) = (context.request_id, &context.env_config.function_name);
            Ok(
                json!({"event": payload, "id": id, "name": name, "left": left.unwrap_or_default().as_millis()}),
            )
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    lambda_runtime::run(service_fn(handle)).await
}
