//! A handler as it would be written for AWS Lambda.

use futures_util::stream::{self, BoxStream, StreamExt};
use lambda_runtime::{Diagnostic, Error, FunctionResponse, LambdaEvent, service_fn};
use serde_json::{Value, json};

type Chunk = Result<&'static str, Error>;
type Response = FunctionResponse<Value, BoxStream<'static, Chunk>>;

fn streamed(last: Chunk) -> Response {
    FunctionResponse::StreamingResponse(stream::iter([Ok("row 1\n"), last]).boxed().into())
}

async fn handle(
    LambdaEvent { payload, context }: LambdaEvent<Value>,
) -> Result<Response, Diagnostic> {
    match payload["how"].as_str() {
        Some("fail") => {
            Err(Diagnostic { error_type: "KeyError".into(), error_message: "'é'".into() })
        }
        Some("exit") => std::process::exit(3),
        Some("hang") => std::future::pending().await,
        Some("stream") => Ok(streamed(Ok("row 2\n"))),
        Some("break") => Ok(streamed(Err("no more rows".into()))),
        _ => {
            let left = context.deadline().duration_since(std::time::SystemTime::now());
            let (id, name) = (context.request_id, &context.env_config.function_name);
            Ok(FunctionResponse::BufferedResponse(
                json!({"event": payload, "id": id, "name": name, "left": left.unwrap_or_default().as_millis()}),
            ))
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    lambda_runtime::run(service_fn(handle)).await
}
