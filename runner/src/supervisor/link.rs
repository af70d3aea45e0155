//! How the supervisors of an attempt tell each other to look at the folder, so that none has to poll it.
//!
//! Each rank greets rank 0 over UDP, and rank 0 answers. A datagram carries counts of news and never
//! the news itself, so a lost, repeated or forged one costs time or a look, and nothing else. While
//! any rank is not heard, all of them poll. The greetings also tell a failed rank that its peers live.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags};
use sendoff_backend::RankInfo;
use sendoff_store::Attempt;
use serde::{Deserialize, Serialize};

const GREET_EVERY: Duration = Duration::from_secs(2);
/// News is sent this often until rank 0 has confirmed it.
const REPEAT_EVERY: Duration = Duration::from_millis(200);
const SILENCE: Duration = Duration::from_secs(10);
/// A flood must not keep the supervisor from its other work.
const MOST_AT_ONCE: usize = 4096;

/// Who has to look.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Audience {
    Leader,
    All,
}

/// How often a rank has had news for rank 0 alone, and for all.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct News {
    for_leader: u64,
    for_all: u64,
    has_left: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Message {
    Greeting {
        rank: u32,
        news: News,
    },
    /// `news_for_all` is the count of the whole attempt, and `heard` that of the addressee.
    Answer {
        news_for_all: u64,
        /// The longest that any rank has been silent, if all have been heard.
        silence: Option<Duration>,
        heard: News,
    },
}

struct Follower {
    address: SocketAddr,
    news: News,
    heard_at: Instant,
}

enum Role {
    Leader { followers: HashMap<u32, Follower>, announced: (u64, bool) },
    Follower { leader: SocketAddr, own: News, confirmed: News, sent: Option<Instant> },
}

pub(super) struct Link {
    socket: UdpSocket,
    /// Tells this attempt's datagrams from those of an earlier user of the port.
    token: i64,
    rank: u32,
    world_size: u32,
    role: Role,
    news_for_all: u64,
    /// Every rank that has not left has been heard since then.
    whole_at: Option<Instant>,
}

/// The socket at which rank 0 of several is to be reached.
pub(super) fn listen(rank: &RankInfo) -> Option<UdpSocket> {
    let address = rank.address.parse().unwrap_or(IpAddr::from(Ipv4Addr::UNSPECIFIED));
    (rank.rank == 0 && rank.world_size > 1).then(|| UdpSocket::bind((address, 0)).ok())?
}

impl Link {
    /// It is `None` if there is one rank, or no way to the others. `listening` is from [`listen`].
    pub fn new(attempt: &Attempt, rank: u32, listening: Option<UdpSocket>) -> Option<Self> {
        let (socket, role) = if rank == 0 {
            (listening?, Role::Leader { followers: HashMap::new(), announced: (0, false) })
        } else {
            let found = (attempt.rendezvous.0.as_str(), attempt.link?).to_socket_addrs().ok()?;
            let leader = found.min_by_key(SocketAddr::is_ipv6)?;
            let own: IpAddr = match leader.ip() {
                address if address.is_loopback() => address,
                IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
            };
            let role = Role::Follower {
                leader,
                own: News::default(),
                confirmed: News::default(),
                sent: None,
            };
            (UdpSocket::bind((own, 0)).ok()?, role)
        };
        socket.set_nonblocking(true).ok()?;
        let (token, world_size) = (attempt.time.as_microsecond(), attempt.world_size);
        Some(Self { socket, token, rank, world_size, role, news_for_all: 0, whole_at: None })
    }

    pub fn to_poll(&self) -> PollFd<'_> {
        PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)
    }

    /// Whether every rank's news would arrive.
    pub fn is_whole(&self) -> bool {
        self.whole_at.is_some_and(|at| at.elapsed() < SILENCE)
    }

    /// Whether a rank that was once heard has not been since `time`.
    pub fn misses_a_rank_since(&self, time: Instant) -> bool {
        self.whole_at.is_some_and(|at| at < time)
    }

    /// Asks rank 0 for its latest answer.
    pub fn greet(&mut self) {
        if let Role::Follower { sent, .. } = &mut self.role {
            *sent = None;
        }
        self.send_what_is_due();
    }

    /// Has others look, at what this rank has already written.
    pub fn tell(&mut self, audience: Audience) {
        match &mut self.role {
            Role::Leader { .. } => self.news_for_all += u64::from(audience == Audience::All),
            Role::Follower { own, .. } => {
                *(if audience == Audience::All {
                    &mut own.for_all
                } else {
                    &mut own.for_leader
                }) += 1;
            }
        }
        self.greet();
    }

    /// Tells rank 0 that this rank will say nothing more.
    pub fn leave(&mut self) {
        if let Role::Follower { own, .. } = &mut self.role {
            own.has_left = true;
            self.tell(Audience::Leader);
        }
    }

    pub fn has_unconfirmed_news(&self) -> bool {
        matches!(self.role, Role::Follower { own, confirmed, .. } if own != confirmed)
    }

    /// Receives and sends what is due, and says whether this rank has to look.
    pub fn exchange(&mut self) -> bool {
        let (mut has_news, mut buffer) = (false, [0; 256]);
        for _ in 0..MOST_AT_ONCE {
            let Ok((length, from)) = self.socket.recv_from(&mut buffer) else { break };
            match serde_json::from_slice::<(i64, Message)>(&buffer[..length]) {
                Ok((token, message)) if token == self.token => has_news |= self.hear(message, from),
                _ => {}
            }
        }
        self.send_what_is_due();
        has_news
    }

    fn hear(&mut self, message: Message, address: SocketAddr) -> bool {
        let (now, silence) = (Instant::now(), self.whole_at.map(|at| at.elapsed()));
        match (message, &mut self.role) {
            (Message::Greeting { rank, news }, Role::Leader { followers, .. })
                if (1..self.world_size).contains(&rank) =>
            {
                let before = followers.insert(rank, Follower { address, news, heard_at: now });
                let before = before.map(|before| before.news).unwrap_or_default();
                self.news_for_all += u64::from(news.for_all != before.for_all);
                let news_for_all = self.news_for_all;
                self.send(Message::Answer { news_for_all, silence, heard: news }, address);
                news != before
            }
            (
                Message::Answer { news_for_all, silence, heard },
                Role::Follower { confirmed, sent, .. },
            ) => {
                (*confirmed, self.whole_at) = (heard, silence.and_then(|it| now.checked_sub(it)));
                let is_news =
                    std::mem::replace(&mut self.news_for_all, news_for_all) != news_for_all;
                // The rank that has news may be waiting to hear that all others live.
                sent.take_if(|_| is_news);
                is_news
            }
            _ => false,
        }
    }

    fn send_what_is_due(&mut self) {
        let mut due = Vec::new();
        match &mut self.role {
            Role::Leader { followers, announced } => {
                let present = || followers.values().filter(|follower| !follower.news.has_left);
                self.whole_at = (followers.len() + 1 == self.world_size as usize).then(|| {
                    present().map(|follower| follower.heard_at).fold(Instant::now(), Ord::min)
                });
                let silence = self.whole_at.map(|at| at.elapsed());
                let is_whole = silence.is_some_and(|silence| silence < SILENCE);
                let news_for_all = self.news_for_all;
                if std::mem::replace(announced, (news_for_all, is_whole)) != *announced {
                    let answer = |heard| Message::Answer { news_for_all, silence, heard };
                    due.extend(present().map(|follower| (answer(follower.news), follower.address)));
                }
            }
            Role::Follower { leader, own, confirmed, sent } => {
                let pause = if own == confirmed { GREET_EVERY } else { REPEAT_EVERY };
                if sent.is_none_or(|sent| sent.elapsed() >= pause) {
                    *sent = Some(Instant::now());
                    due.push((Message::Greeting { rank: self.rank, news: *own }, *leader));
                }
            }
        }
        due.into_iter().for_each(|(message, to)| self.send(message, to));
    }

    fn send(&self, message: Message, to: SocketAddr) {
        let _ =
            serde_json::to_vec(&(self.token, message)).map(|bytes| self.socket.send_to(&bytes, to));
    }
}

#[cfg(test)]
mod tests {
    use sendoff_backend::SchedulerId;

    use super::*;

    /// Rank 0 and the two others of an attempt.
    fn three() -> [Link; 3] {
        let alone = RankInfo::alone(SchedulerId { id: "1".into(), cluster: None }, "n".into());
        let mut socket = listen(&RankInfo { world_size: 3, ..alone });
        let attempt = serde_json::from_value(serde_json::json!({
            "number": 1, "run": 1, "life": 1, "ticket": 0, "scheduler_id": "1", "script": "",
            "restarts": 0, "hosts": [], "world_size": 3, "rendezvous": ["127.0.0.1", 0],
            "link": socket.as_ref().unwrap().local_addr().unwrap().port(),
            "time": "2026-01-01T00:00:00Z",
        }));
        let attempt = attempt.unwrap();
        [0, 1, 2].map(|rank| Link::new(&attempt, rank, socket.take()).unwrap())
    }

    /// Which ranks have to look, once `is_done` holds.
    fn exchange_until(links: &mut [Link], is_done: impl Fn(&[Link]) -> bool) -> Vec<bool> {
        let (began, mut looks) = (Instant::now(), vec![false; links.len()]);
        while !is_done(links) {
            assert!(began.elapsed() < Duration::from_secs(30));
            links.iter_mut().zip(&mut looks).for_each(|(link, look)| *look |= link.exchange());
        }
        looks
    }

    #[test]
    fn no_rank_relies_on_the_link_until_all_are_heard() {
        let mut links = three();
        links[1].tell(Audience::Leader);
        exchange_until(&mut links[..2], |links| !links[1].has_unconfirmed_news());
        assert!(!links.iter().any(Link::is_whole));
        assert_eq!(
            exchange_until(&mut links, |links| links.iter().all(Link::is_whole)),
            [false; 3]
        );
    }

    #[test]
    fn a_rank_is_missed_until_it_is_heard_or_has_left() {
        let mut links = three();
        exchange_until(&mut links, |links| links.iter().all(Link::is_whole));
        links[0].exchange();
        let Role::Leader { followers, .. } = &mut links[0].role else { unreachable!() };
        followers.get_mut(&2).unwrap().heard_at -= SILENCE;
        links[0].exchange();
        let time = Instant::now();
        links[1].tell(Audience::All);
        exchange_until(&mut links[..2], |links| !links[1].has_unconfirmed_news());
        assert!(links[..2].iter().all(|link| link.misses_a_rank_since(time)));
        links[2].leave();
        exchange_until(&mut links, |links| !links[0].misses_a_rank_since(time));
        links[1].greet();
        exchange_until(&mut links, |links| !links[1].misses_a_rank_since(time));
        assert!(links[..2].iter().all(Link::is_whole));
    }

    #[test]
    fn news_reaches_its_audience_and_a_strangers_datagram_reaches_nobody() {
        let mut links = three();
        exchange_until(&mut links, |links| links.iter().all(Link::is_whole));
        links[2].tell(Audience::All);
        let have_heard = |links: &[Link]| links.iter().all(|link| link.news_for_all == 1);
        assert_eq!(exchange_until(&mut links, have_heard), [true; 3]);

        links[1].token += 1;
        links[1].tell(Audience::All);
        links[2].leave();
        let looks = exchange_until(&mut links, |links| !links[2].has_unconfirmed_news());
        assert_eq!(looks, [true, false, false]);
        assert!(have_heard(&links));
    }
}
