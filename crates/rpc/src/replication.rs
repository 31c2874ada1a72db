//! Both ends of `Replication.Replicate`. It is ordinary gRPC, framed here to save two copies.

use std::convert::Infallible;

use bytes::Bytes;
use futures::future::Either;
use futures::{Stream, StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue, TE};
use hyper::{HeaderMap, Method, Request, Response, Uri};
use tonic::Status;
use tonic::body::Body;
use tonic::metadata::GRPC_CONTENT_TYPE;
use tower::ServiceExt;

use crate::framing::{self, InboundStream};
use crate::proto::{FollowerMessage, LeaderMessage};
use crate::{Channel, GrpcService, PeerRole, authorize};

const PATH: &str = "/millrace.rpc.v1.Replication/Replicate";

/// The follower's end.
pub async fn follow(
    leader: Channel,
    messages: impl Stream<Item = FollowerMessage> + Send + 'static,
) -> Result<InboundStream<LeaderMessage>, Status> {
    let mut request = Request::new(body(messages.map(|it| Frame::data(framing::encode(&it)))));
    (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static(PATH));
    let headers = [(CONTENT_TYPE, GRPC_CONTENT_TYPE), (TE, HeaderValue::from_static("trailers"))];
    request.headers_mut().extend(headers);
    let response = leader.oneshot(request).await?;
    framing::check_status(response.headers())?;
    Ok(InboundStream::new(response.into_body()))
}

/// Gives each stream that a broker opens to `lead`, and every other call to `rest`.
pub fn serve<Leading, Messages>(
    lead: impl Fn(InboundStream<FollowerMessage>) -> Leading + Clone + Send + 'static,
    rest: impl GrpcService,
) -> impl GrpcService
where
    Leading: Future<Output = Result<Messages, Status>> + Send + 'static,
    Messages: Stream<Item = LeaderMessage> + Send + 'static,
{
    tower::service_fn(move |request: Request<Body>| {
        if request.uri().path() != PATH {
            return Either::Left(rest.clone().oneshot(request));
        }
        let request = tonic::Request::from_http(request);
        let leading = authorize(&request, &[PeerRole::Broker])
            .map(|()| lead(InboundStream::new(request.into_inner())));
        Either::Right(async {
            let messages = async { leading?.await }.await;
            Ok(messages.map_or_else(Status::into_http, respond))
        })
    })
}

fn respond(messages: impl Stream<Item = LeaderMessage> + Send + 'static) -> Response<Body> {
    let chunks = messages.flat_map(|message| stream::iter(framing::encode_sharing(message)));
    let success = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from(0))]);
    let frames = chunks.map(Frame::data).chain(stream::iter([Frame::trailers(success)]));
    let mut response = Response::new(body(frames));
    response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    response
}

fn body(frames: impl Stream<Item = Frame<Bytes>> + Send + 'static) -> Body {
    Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)))
}
