//! Unix sockets between processes of one user. They have abstract names, never block, and keep messages whole.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;
use symgpu_hal::{Error, ErrorKind, Result};

use crate::errors::system;
use crate::id::TeamId;
use crate::os::{Uninherited, syscall};

/// A longer message is cut off.
pub(crate) const MAX_MESSAGE: usize = 16 << 10;
const BACKLOG: i32 = 1024;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn open(name: TeamId) -> Result<(Uninherited, SocketAddrUnix), Errno> {
    let name = format!("symgpu/{}/{name}", geteuid().as_raw());
    let socket =
        Uninherited::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))?;
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

pub(crate) struct Listener(Uninherited);

impl Listener {
    /// `None` if the name is taken.
    pub fn bind(name: TeamId) -> Result<Option<Self>> {
        let bound = open(name).and_then(|(socket, address)| {
            syscall(|| net::bind(&socket, &address))?;
            syscall(|| net::listen(&socket, BACKLOG))?;
            Ok(socket)
        });
        match bound {
            Ok(socket) => Ok(Some(Self(socket))),
            Err(Errno::ADDRINUSE) => Ok(None),
            Err(errno) => Err(system("listen on a Unix socket", errno)),
        }
    }

    /// The next waiting connection of this user. Those of other users are closed.
    pub fn accept(&self) -> Result<Option<Link>> {
        loop {
            match Uninherited::open(|| net::accept_with(&self.0, FLAGS)).map(Link) {
                Ok(link) if link.is_same_user()? => return Ok(Some(link)),
                Ok(_) | Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(system("accept a connection", errno)),
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) struct Link(Uninherited);

pub(crate) enum Received {
    Nothing,
    Closed,
    Message(Vec<u8>, Option<OwnedFd>),
}

#[derive(PartialEq, Eq)]
pub(crate) enum Sent {
    Done,
    /// The socket's buffer is full.
    Later,
    Closed,
}

impl Link {
    /// `None` if nobody takes connections under that name now.
    pub fn connect(name: TeamId) -> Result<Option<Self>> {
        match open(name)
            .and_then(|(socket, address)| syscall(|| net::connect(&socket, &address)).map(|()| Self(socket)))
        {
            Ok(link) if link.is_same_user()? => Ok(Some(link)),
            Ok(_) => Err(Error::new(
                ErrorKind::System,
                "a process of another user holds the team's socket; join with a new id",
            )),
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(errno) => Err(system("connect to a Unix socket", errno)),
        }
    }

    /// Not through rustix, whose credentials cannot hold the process id 0 that a peer in another PID namespace has.
    fn is_same_user(&self) -> Result<bool> {
        let (mut peer, mut size) =
            (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
        let socket = self.as_fd().as_raw_fd();
        syscall(|| {
            // SAFETY: `peer` has the size that is passed.
            match unsafe {
                libc::getsockopt(
                    socket,
                    libc::SOL_SOCKET,
                    libc::SO_PEERCRED,
                    (&raw mut peer).cast(),
                    &mut size,
                )
            } {
                0 => Ok(()),
                _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
            }
        })
        .map_err(|errno| system("ask for a peer's user", errno))?;
        Ok(peer.uid == geteuid().as_raw())
    }

    /// `bytes` is not empty.
    pub fn send(&self, bytes: &[u8], descriptor: Option<BorrowedFd<'_>>) -> Result<Sent> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            ancillary.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        match syscall(|| net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::NOSIGNAL)) {
            Ok(_) => Ok(Sent::Done),
            // A user may have only so many descriptors in flight.
            Err(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => Ok(Sent::Later),
            Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => Ok(Sent::Closed),
            Err(errno) => Err(system("send to another rank", errno)),
        }
    }

    pub fn receive(&self) -> Result<Received> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let mut bytes = [0; MAX_MESSAGE];
        let mut attempt = || {
            syscall(|| {
                net::recvmsg(
                    &self.0,
                    &mut [IoSliceMut::new(&mut bytes)],
                    &mut ancillary,
                    RecvFlags::CMSG_CLOEXEC,
                )
            })
        };
        // A peer that closes with messages unread causes one reset, ahead of what it had sent.
        let received =
            attempt().or_else(|errno| if errno == Errno::CONNRESET { attempt() } else { Err(errno) });
        match received {
            Ok(message) if message.bytes > 0 => {
                let descriptor = ancillary.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
                    _ => None,
                });
                Ok(Received::Message(bytes[..message.bytes.min(MAX_MESSAGE)].to_vec(), descriptor))
            }
            Err(Errno::AGAIN | Errno::INTR) => Ok(Received::Nothing),
            Ok(_) | Err(Errno::CONNRESET | Errno::NOTCONN) => Ok(Received::Closed),
            Err(errno) => Err(system("receive from another rank", errno)),
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The position of the first socket that has one of `events`, or whose other end is closed.
pub(crate) fn first_ready<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    events: PollFlags,
) -> Option<usize> {
    // Some sandboxes report a hang-up only to those who ask.
    let ask = |socket| PollFd::from_borrowed_fd(socket, events | PollFlags::RDHUP);
    let mut polled: Vec<_> = sockets.into_iter().map(ask).collect();
    if polled.is_empty() {
        return None;
    }
    poll(&mut polled, Some(&Timespec::default())).ok()?;
    polled.iter().position(|socket| !socket.revents().is_empty())
}
