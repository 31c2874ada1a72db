//! Carries gRPC calls between processes, in place of HTTP/2 and TLS.
//!
//! Each call has a socket of its own, so calls on one channel can overtake each other.

use std::future::{pending, ready};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt, stream};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper::http::request;
use hyper::{Request, Response};
use millrace_rpc::{Channel, GrpcService, Network, PeerRole, PeerRoles, TrafficClass, Transport};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::body::Body;
use tower::ServiceExt;

use super::executor::{self, Thread, sleep};
use super::network::{Server, Service, handshake, server_on, travel};
use super::socket::{self, Machine, Packet, Route, Sender, Socket};
use crate::random;

/// The network as one process sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GrpcNetwork {
    pub(crate) machine: Machine,
    /// The role that the process's certificate would prove.
    pub(crate) role: PeerRole,
    /// Each step of a backup round waits up to this long, so that transactions can end between the steps.
    pub(crate) max_backup_delay: Duration,
}

impl GrpcNetwork {
    pub(crate) fn new(machine: Machine, role: PeerRole) -> GrpcNetwork {
        GrpcNetwork { machine, role, max_backup_delay: Duration::ZERO }
    }
}

#[derive(Clone, Debug)]
struct GrpcChannel {
    route: Route,
    role: PeerRole,
    max_backup_delay: Duration,
    class: TrafficClass,
    /// The thread of the service that the channel has connected to.
    connected_to: Arc<Mutex<Option<Thread>>>,
}

pub(crate) fn service(thread: Thread, service: impl GrpcService) -> Service {
    let call = move |request| {
        service.clone().oneshot(request).unwrap_or_else(|never| match never {}).boxed()
    };
    Service { thread, call: Box::new(call) }
}

impl Network for GrpcNetwork {
    fn dial(&self, address: SocketAddr, _peer: PeerRole, class: TrafficClass) -> Channel {
        let route = (self.machine, Machine::at(address));
        let GrpcNetwork { role, max_backup_delay, .. } = *self;
        Channel::new(GrpcChannel {
            route,
            role,
            max_backup_delay,
            class,
            connected_to: Arc::default(),
        })
    }

    fn resolve<'a>(&'a self, names: &'a [String]) -> BoxFuture<'a, Vec<SocketAddr>> {
        ready(names.iter().filter_map(|name| name.parse().ok()).collect()).boxed()
    }

    fn connect_idle(
        &self,
        address: SocketAddr,
    ) -> BoxFuture<'static, Option<BoxFuture<'static, ()>>> {
        let route = (self.machine, Machine::at(address));
        Box::pin(async move {
            handshake(route).await.ok()?;
            let (client_end, server_end) = socket::pair(route, false);
            server_on(route.1).ok()?.health_checks.thread.spawn(wait_until_closed(server_end));
            Some(wait_until_closed(client_end).boxed())
        })
    }
}

async fn wait_until_closed(socket: Socket) {
    while socket.1.receive().await.is_ok() {}
    drop(socket);
}

impl Transport for GrpcChannel {
    fn send(&self, request: Request<Body>) -> BoxFuture<'static, Result<Response<Body>, Status>> {
        self.clone().call(request).map_err(transport_error).boxed()
    }
}

fn transport_error(error: io::Error) -> Status {
    Status::from_error(Box::new(error))
}

impl GrpcChannel {
    async fn call(self, request: Request<Body>) -> io::Result<Response<Body>> {
        if !self.connected_to.lock().is_some_and(Thread::is_alive) {
            handshake(self.route).await?;
        }
        if request.uri().path().ends_with("/BackUp") {
            sleep(self.max_backup_delay * random::below(100) as u32 / 100).await;
        }
        let (mut head, mut body) = request.into_parts();
        head.extensions.insert(PeerRoles::only(self.role));
        let (first_bytes, is_unary) = take_ready_bytes(&mut body);
        let ((sender, receiver), server_end) = socket::pair(self.route, true);
        let sender = Arc::new(sender);
        if is_unary && self.role != PeerRole::Operator && socket::is_congested() {
            self.sometimes_repeat_later(&head, &first_bytes);
        }
        self.start_serving(head, server_end, is_unary)?;
        sender.send(Packet::Data(first_bytes));
        let cancellation = CancellationToken::new();
        if !is_unary {
            let (sender, cancellation) = (sender.clone(), cancellation.clone());
            executor::current().spawn(async move {
                cancellation.run_until_cancelled(send_body(body, &sender)).await;
            });
        }

        // The call stays open until its caller drops the response.
        let open_call = (sender, cancellation.drop_guard());
        let Packet::ResponseHead(head) = receiver.receive().await? else {
            return Err(ErrorKind::InvalidData.into());
        };
        let frames = stream::unfold(Some((receiver, open_call)), |state| async move {
            let (receiver, open_call) = state?;
            match receiver.receive().await {
                Ok(packet) => Some((Ok(frame_of(packet)?), Some((receiver, open_call)))),
                Err(error) => Some((Err(transport_error(error)), None)),
            }
        });
        Ok(Response::from_parts(
            *head,
            Body::new(StreamBody::new(futures::StreamExt::fuse(frames))),
        ))
    }

    fn service_of<'a>(&self, server: &'a Server) -> &'a Service {
        match self.class {
            TrafficClass::Main => &server.main,
            TrafficClass::HealthCheck => &server.health_checks,
        }
    }

    fn start_serving(
        &self,
        head: request::Parts,
        socket: Socket,
        is_unary: bool,
    ) -> io::Result<()> {
        let server = server_on(self.route.1)?;
        let thread = self.service_of(&server).thread;
        *self.connected_to.lock() = Some(thread);
        let channel = self.clone();
        thread.spawn(async move {
            serve(channel.service_of(&server), head, socket, is_unary).await;
        });
        Ok(())
    }

    /// A caller that gives up and retries can cause the same: its first request arrives after its second.
    fn sometimes_repeat_later(&self, head: &request::Parts, bytes: &Bytes) {
        if !random::percent(5) || !executor::current().is_alive() {
            return;
        }
        let request = Request::from_parts(head.clone(), Body::new(Full::new(bytes.clone())));
        let (channel, disasters) = (self.clone(), socket::disasters());
        Thread::ROOT.spawn(async move {
            sleep(random::millis(0..3000)).await;
            travel(channel.route).await;
            if socket::disasters() != disasters {
                return;
            }
            let Ok(server) = server_on(channel.route.1) else { return };
            let thread = channel.service_of(&server).thread;
            thread.spawn(async move { drop((channel.service_of(&server).call)(request).await) });
        });
    }
}

/// Returns the bytes that `body` has ready, and whether they are all of it.
fn take_ready_bytes(body: &mut Body) -> (Bytes, bool) {
    let mut bytes = Vec::new();
    loop {
        match body.frame().now_or_never() {
            Some(Some(Ok(frame))) => {
                bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data))
            }
            Some(None | Some(Err(_))) => return (bytes.into(), true),
            None => return (bytes.into(), false),
        }
    }
}

async fn serve(service: &Service, head: request::Parts, socket: Socket, is_unary: bool) {
    let (sender, receiver) = socket;
    let Ok(Packet::Data(first_bytes)) = receiver.receive().await else { return };
    let (frame_sender, mut frames) = mpsc::unbounded_channel();
    let body = match is_unary {
        true => Body::new(Full::new(first_bytes)),
        false => {
            _ = frame_sender.send(Ok::<_, Status>(Frame::data(first_bytes)));
            Body::new(StreamBody::new(stream::poll_fn(move |context| frames.poll_recv(context))))
        }
    };
    let respond = async {
        let (head, body) = (service.call)(Request::from_parts(head, body)).await.into_parts();
        sender.send(Packet::ResponseHead(Box::new(head)));
        send_body(body, &sender).await;
    };
    let receive_until_cancelled = async {
        let mut frame_sender = Some(frame_sender);
        while let Ok(packet) = receiver.receive().await {
            match (frame_of(packet), &frame_sender) {
                (Some(frame), Some(frame_sender)) => _ = frame_sender.send(Ok(frame)),
                _ => frame_sender = None,
            }
        }
        // A server drops the handler of a cancelled call, unless the cancellation comes too late.
        if is_unary && random::percent(50) {
            pending::<()>().await;
        }
    };
    tokio::select! {
        biased;
        () = respond => {}
        () = receive_until_cancelled => {}
    }
}

async fn send_body(mut body: Body, sender: &Sender) {
    while let Some(frame) = body.frame().await {
        let Ok(frame) = frame else { return };
        match frame.into_data() {
            Ok(bytes) => sender.send(Packet::Data(bytes)),
            Err(frame) => sender.send(Packet::Trailers(frame.into_trailers().unwrap_or_default())),
        }
    }
    sender.send(Packet::End);
}

fn frame_of(packet: Packet) -> Option<Frame<Bytes>> {
    match packet {
        Packet::Data(bytes) => Some(Frame::data(bytes)),
        Packet::Trailers(trailers) => Some(Frame::trailers(trailers)),
        Packet::ResponseHead(_) | Packet::End | Packet::Close => None,
    }
}
