//! S3 and stores that speak its protocol, configured by the standard AWS settings.

use std::ops::Range;

use aws_config::timeout::TimeoutConfig;
use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::config::{Credentials, Region, RequestChecksumCalculation, StalledStreamProtectionConfig};
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use aws_sdk_s3::{Client, config};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use rouse_api::error_chain;
use rouse_api::rpc::{Access, File};

use super::{CONNECT_TIMEOUT, MAX_FILES, STALL_TIMEOUT};
use crate::Error;

const DEFAULT_REGION: Region = Region::from_static("us-east-1");
const PARALLEL_UPLOADS: usize = 4;
const CREDENTIALS_REMEDY: &str =
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to credentials with access to the bucket";

/// The keys under one prefix of a bucket.
pub struct Bucket {
    client: Client,
    /// Empty unless the model has named its own.
    pub endpoint: String,
    bucket: String,
    prefix: String,
}

impl Bucket {
    pub async fn connect(bucket: &str, prefix: &str, access: &Access) -> Self {
        let mut loader =
            aws_config::from_env().timeout_config(TimeoutConfig::builder().connect_timeout(CONNECT_TIMEOUT).build());
        let endpoint = access.get("AWS_ENDPOINT_URL_S3").or(access.get("AWS_ENDPOINT_URL"));
        let region = access.get("AWS_REGION").or(access.get("AWS_DEFAULT_REGION"));
        if let Some((id, secret)) = access.get("AWS_ACCESS_KEY_ID").zip(access.get("AWS_SECRET_ACCESS_KEY")) {
            let token = access.get("AWS_SESSION_TOKEN").map(str::to_owned);
            loader = loader.credentials_provider(Credentials::new(id, secret, token, None, "secretRef"));
        } else if endpoint.is_some() {
            // Our own identity never goes to a server that somebody else has named.
            loader = loader.no_credentials();
        }
        if let Some(endpoint) = endpoint {
            // Naming a region keeps the SDK from asking the instance's metadata service for one.
            loader = loader.endpoint_url(endpoint).region(DEFAULT_REGION);
        }
        if let Some(region) = region {
            loader = loader.region(Region::new(region.to_owned()));
        }
        let shared = loader.load().await;
        // The SDK would give up after 5 s. Downloads are watched here.
        let stalls = StalledStreamProtectionConfig::enabled().download_enabled(false).grace_period(STALL_TIMEOUT);
        let mut config = config::Builder::from(&shared).stalled_stream_protection(stalls.build());
        if shared.region().is_none() {
            config = config.region(DEFAULT_REGION);
        }
        if shared.endpoint_url().is_some() || std::env::var_os("AWS_ENDPOINT_URL_S3").is_some() {
            // Other stores seldom have a host name per bucket, and many refuse AWS's newer checksums.
            config =
                config.force_path_style(true).request_checksum_calculation(RequestChecksumCalculation::WhenRequired);
        }
        let endpoint = endpoint.unwrap_or_default().to_owned();
        Self {
            client: Client::from_conf(config.build()),
            endpoint,
            bucket: bucket.to_owned(),
            prefix: prefix.to_owned(),
        }
    }

    pub async fn list(&self) -> Result<Vec<File>, Error> {
        let mut files = Vec::new();
        let mut pages = self.client.list_objects_v2().bucket(&self.bucket).prefix(&self.prefix).into_paginator().send();
        while let Some(page) = self.unless_stalled("", pages.next()).await? {
            files.extend(page.map_err(|error| self.explain("", &error))?.contents().iter().filter_map(|object| {
                Some(File {
                    path: object.key()?.strip_prefix(&self.prefix)?.to_owned(),
                    size: object.size()?.try_into().ok()?,
                    version: object.e_tag().unwrap_or_default().to_owned(),
                })
            }));
            if files.len() > MAX_FILES {
                let cause = format!("it holds more than {MAX_FILES} objects");
                return Err(Error::Refused {
                    place: self.place(""),
                    cause,
                    remedy: "name the prefix of one checkpoint",
                });
            }
        }
        // Some stores list no ETags, without which a replaced object would go unnoticed.
        for file in files.iter_mut().filter(|file| file.version.is_empty()) {
            let request = self.client.head_object().bucket(&self.bucket).key(self.key(&file.path));
            let object = self.unless_stalled(&file.path, request.send()).await?;
            file.version = object.map_err(|error| self.explain(&file.path, &error))?.e_tag.unwrap_or_default();
        }
        Ok(files)
    }

    /// Moves the start of `range` past all that `sink` has been given, also if it then fails.
    pub async fn stream(&self, file: &File, range: &mut Range<u64>, sink: &mut impl FnMut(&[u8])) -> Result<(), Error> {
        let path = &file.path;
        let etag = Some(file.version.clone()).filter(|etag| !etag.is_empty());
        let request = self.client.get_object().bucket(&self.bucket).key(self.key(path)).set_if_match(etag.clone());
        let request = request.range(format!("bytes={}-{}", range.start, range.end - 1));
        let mut object =
            self.unless_stalled(path, request.send()).await?.map_err(|error| self.explain(path, &error))?;
        // Not every store honours If-Match.
        if etag.zip(object.e_tag()).is_some_and(|(listed, sent)| listed.trim_matches('"') != sent.trim_matches('"')) {
            return Err(Error::Changed { place: self.place(path) });
        }
        let wanted = range.end - range.start;
        let wrong_length = |sent| self.unreachable(path, format!("it sent {sent} bytes where {wanted} were asked for"));
        // A store that ignores the range would send the file from its start.
        match object.content_length().map(|length| length as u64) {
            Some(length) if length != wanted => return Err(wrong_length(length)),
            None if object.content_range().is_none() && wanted != file.size => return Err(wrong_length(file.size)),
            _ => {}
        }
        while let Some(chunk) = self.unless_stalled(path, object.body.next()).await? {
            let chunk = chunk.map_err(|error| self.unreachable(path, error_chain(&error)))?;
            let chunk = &chunk[..chunk.len().min((range.end - range.start) as usize)];
            sink(chunk);
            range.start += chunk.len() as u64;
        }
        if range.is_empty() { Ok(()) } else { Err(wrong_length(wanted - (range.end - range.start))) }
    }

    pub async fn put(&self, path: &str, content: Bytes) -> Result<(), Error> {
        let request = self.client.put_object().bucket(&self.bucket).key(self.key(path)).body(content.into());
        request.send().await.map(drop).map_err(|error| self.explain(path, &error))
    }

    /// Writes an object from its parts. It appears whole or not at all.
    pub async fn put_parts(&self, path: &str, parts: impl Stream<Item = Result<Bytes, Error>>) -> Result<(), Error> {
        let (bucket, key) = (&self.bucket, &self.key(path));
        let begun = self.client.create_multipart_upload().bucket(bucket).key(key).send().await;
        let id = &begun.map_err(|error| self.explain(path, &error))?.upload_id.unwrap_or_default();
        let uploads = parts.zip(futures::stream::iter(1..)).map(|(part, number)| async move {
            let request = self.client.upload_part().bucket(bucket).key(key).upload_id(id).part_number(number);
            let sent = request.body(part?.into()).send().await.map_err(|error| self.explain(path, &error))?;
            Ok::<_, Error>(CompletedPart::builder().part_number(number).set_e_tag(sent.e_tag).build())
        });
        let outcome = async {
            let parts = uploads.buffered(PARALLEL_UPLOADS).try_collect().await?;
            let request = self.client.complete_multipart_upload().bucket(bucket).key(key).upload_id(id);
            let request = request.multipart_upload(CompletedMultipartUpload::builder().set_parts(Some(parts)).build());
            request.send().await.map(drop).map_err(|error| self.explain(path, &error))
        }
        .await;
        if outcome.is_err() {
            // Parts left behind would be billed for ever.
            self.client.abort_multipart_upload().bucket(bucket).key(key).upload_id(id).send().await.ok();
        }
        outcome
    }

    fn key(&self, path: &str) -> String {
        format!("{}{path}", self.prefix)
    }

    fn place(&self, path: &str) -> String {
        format!("s3://{}/{}", self.bucket, self.key(path))
    }

    fn unreachable(&self, path: &str, cause: String) -> Error {
        Error::Unreachable { place: self.place(path), cause }
    }

    async fn unless_stalled<T>(&self, path: &str, step: impl Future<Output = T>) -> Result<T, Error> {
        let stalled = |_| self.unreachable(path, format!("nothing arrived for {STALL_TIMEOUT:?}"));
        tokio::time::timeout(STALL_TIMEOUT, step).await.map_err(stalled)
    }

    fn explain<E>(&self, path: &str, error: &SdkError<E, HttpResponse>) -> Error
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let place = self.place(path);
        let status = error.as_service_error().and(error.raw_response()).map(|response| response.status().as_u16());
        let cause = match (error.code(), error.message()) {
            (Some(code), Some(message)) => format!("{code}: {message}"),
            (Some(code), None) => code.to_owned(),
            _ => error_chain(error),
        };
        let remedy = match (status, error.code().unwrap_or_default()) {
            (_, "NoSuchBucket") => {
                let remedy = "create it, or check its name and AWS_ENDPOINT_URL";
                return Error::Refused { place, cause: format!("the bucket `{}` does not exist", self.bucket), remedy };
            }
            (Some(412), _) | (_, "NoSuchKey") => return Error::Changed { place },
            (Some(301), _) | (_, "AuthorizationHeaderMalformed") => "set AWS_REGION to the bucket's region",
            (Some(401 | 403), _) => CREDENTIALS_REMEDY,
            (None, _) if cause.contains("credentials") => CREDENTIALS_REMEDY,
            (None | Some(408 | 429 | 500..), _) => return Error::Unreachable { place, cause },
            _ => "check the source and the AWS settings",
        };
        Error::Refused { place, cause, remedy }
    }
}
