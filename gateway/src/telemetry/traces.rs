//! OpenTelemetry traces over OTLP/HTTP, set up by the standard variables: a span for each request with the GenAI
//! conventions' attributes, and one beneath it for each phase.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hyper::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Array, Context, KeyValue, Value};
use opentelemetry_http::{HeaderExtractor, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tokio::runtime::Handle;

use super::Record;
use super::timing::Phases;
use crate::request::Api;

const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The exporter has a thread of its own, from which this gets back to the runtime.
#[derive(Debug)]
struct Courier {
    client: reqwest::Client,
    runtime: Handle,
    is_failing: AtomicBool,
}

#[tonic::async_trait]
impl HttpClient for Courier {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (client, request) = (self.client.clone(), reqwest::Request::try_from(request)?);
        let outcome = self.runtime.spawn(async move { client.execute(request).await }).await?;
        let outcome = outcome.map(|response| response.status()).map_err(reqwest::Error::without_url);
        let failure = match &outcome {
            Ok(status) => (!status.is_success()).then(|| status.to_string()),
            Err(error) => Some(rouse_api::error_chain(error)),
        };
        if let (false, Some(cause)) = (self.is_failing.swap(failure.is_some(), Ordering::Relaxed), failure) {
            tracing::warn!(
                "traces are being dropped: {cause}; have OTEL_EXPORTER_OTLP_ENDPOINT name a port for OTLP/HTTP"
            );
        }
        Ok(Response::builder().status(outcome?).body(Bytes::new())?)
    }
}

pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Traces {
    /// Wrong settings cost the traces, and no request.
    pub fn from_environment() -> Option<Self> {
        variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or_else(|| variable("OTEL_EXPORTER_OTLP_ENDPOINT"))?;
        if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return None;
        }
        let complain =
            |error: HttpError| tracing::warn!("there will be no traces: {error}; correct the OTEL_ variables");
        Self::new().map_err(complain).ok()
    }

    fn new() -> Result<Self, HttpError> {
        let protocol =
            variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL").or_else(|| variable("OTEL_EXPORTER_OTLP_PROTOCOL"));
        if let Some(other) = protocol.filter(|protocol| protocol != "http/protobuf") {
            return Err(format!("they are sent as http/protobuf, and not as {other}").into());
        }
        let client = reqwest::Client::builder().timeout(EXPORT_TIMEOUT).build()?;
        let courier = Courier { client, runtime: Handle::current(), is_failing: false.into() };
        let exporter = SpanExporter::builder().with_http().with_http_client(courier).build()?;
        let is_named = variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name="));
        let name =
            (!is_named && variable("OTEL_SERVICE_NAME").is_none()).then(|| KeyValue::new("service.name", "rouse"));
        let resource = Resource::builder().with_attributes(name).build();
        let provider = SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
        Ok(Self { tracer: provider.tracer("rouse"), provider })
    }

    pub(super) fn parent(&self, headers: &HeaderMap) -> Context {
        TraceContextPropagator::new().extract_with_context(&Context::new(), &HeaderExtractor(headers))
    }

    /// The phases' spans are laid end to end, also where a request went through one of them twice.
    pub(super) fn add(&self, record: &Record, parent: &Context, start: SystemTime, phases: &Phases) {
        let (name, attributes) = describe(record);
        let span = self.tracer.span_builder(name).with_kind(SpanKind::Server).with_start_time(start);
        let mut span = span.with_attributes(attributes).start_with_context(&self.tracer, parent);
        if record.outcome != "ok" {
            span.set_attribute(KeyValue::new("error.type", record.outcome));
            span.set_status(Status::error(record.outcome));
        }
        let (context, mut time) = (parent.with_span(span), start);
        let child = |name: &'static str, from: SystemTime, length: Duration| {
            let span = self.tracer.span_builder(name).with_start_time(from);
            span.start_with_context(&self.tracer, &context).end_with_timestamp(from + length);
        };
        let tool_time = record.asked.as_ref().and_then(|(_, turn, _)| turn.tool_time());
        tool_time.into_iter().for_each(|length| child("tool", start - length, length));
        for (name, length) in phases.iter().copied().filter(|(_, length)| !length.is_zero()) {
            child(name, time, length);
            time += length;
        }
        context.span().end_with_timestamp(time);
    }

    /// Sends what is left.
    pub async fn close(&self) {
        let provider = self.provider.clone();
        tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(CLOSE_TIMEOUT)).await.ok();
    }
}

fn describe(record: &Record) -> (String, Vec<KeyValue>) {
    let mut attributes = vec![KeyValue::new("rouse.request_id", record.id.clone())];
    let key = record.key.as_ref().filter(|key| !key.name.is_empty());
    attributes.extend(key.map(|key| KeyValue::new("rouse.key", key.name.clone())));
    let Some((api, turn, tier)) = &record.asked else { return ("POST".into(), attributes) };
    let operation = match api {
        Api::Chat => "chat",
        Api::Completion => "text_completion",
        Api::Embedding => "embeddings",
    };
    attributes.extend([
        KeyValue::new("gen_ai.operation.name", operation),
        KeyValue::new("gen_ai.provider.name", "rouse"),
        KeyValue::new("gen_ai.request.model", turn.model.clone()),
        KeyValue::new("rouse.tier", tier.label()),
    ]);
    let prompt_tokens = record.totals.prompt_tokens;
    attributes.extend((prompt_tokens > 0).then(|| KeyValue::new("gen_ai.usage.input_tokens", prompt_tokens as i64)));
    if !record.finish_reasons.is_empty() {
        let reasons = record.finish_reasons.iter().map(|reason| (*reason).into()).collect();
        attributes.extend([
            KeyValue::new("gen_ai.response.model", turn.author()),
            KeyValue::new("gen_ai.response.finish_reasons", Value::Array(Array::String(reasons))),
            KeyValue::new("gen_ai.usage.cache_read.input_tokens", record.totals.cached_tokens as i64),
            KeyValue::new("gen_ai.usage.output_tokens", record.totals.completion_tokens as i64),
        ]);
    }
    (format!("{operation} {}", turn.model), attributes)
}
