//! The one way to forward an operation to the agent: the macro [`forward!`].

use std::path::PathBuf;

use sendoff_store::{Result, id};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    connection::{Connection, RequestClass},
    wire::{self, AgentRequest, Repeat},
};

/// Something that has operations, and is either in this process or on a login node.
pub(crate) trait Forwarded {
    /// What an operation's body works on.
    type Local;
    /// What the agent is sent, to find the same thing on its side.
    type Address: Serialize + DeserializeOwned;

    fn route(&self) -> Route<'_, Self::Local, Self::Address>;
    fn open(address: Self::Address) -> Result<Self::Local>;
}

pub(crate) enum Route<'a, Local, Address> {
    Local(&'a Local),
    Remote(&'a AgentClient, &'a Address),
}

/// An operation's name, and a function from its encoded arguments to its encoded reply.
pub(crate) type Operation = (&'static str, fn(&[u8]) -> Result<Vec<u8>>);

/// Defines operations on a [`Forwarded`] type. Each becomes a method, which runs the body here or
/// has the agent run it, and an entry of the named table, which `agent.rs` must list.
///
/// The brackets give the operation's [`RequestClass`] and its [`Repeat`].
macro_rules! forward {
    ($table:ident: $target:ty as $local:pat_param => $(
        $(#[$doc:meta])*
        fn $name:ident($($arg:ident: $kind:ty),*) -> $reply:ty [$class:expr, $repeat:expr] $body:block
    )*) => {
        impl $target {$(
            $(#[$doc])*
            pub fn $name(&self, $($arg: $kind),*) -> sendoff_store::Result<$reply> {
                use $crate::ssh::{connection::RequestClass::*, forward::*, wire::Repeat::*};
                match Forwarded::route(self) {
                    Route::Local($local) => $body,
                    Route::Remote(agent, address) => {
                        let name = concat!(module_path!(), "::", stringify!($name));
                        agent.call(name, $class, $repeat, &(address, ($($arg,)*)))
                    }
                }
            }
        )*}

        pub(crate) const $table: &[$crate::ssh::forward::Operation] = &[$(
            (concat!(module_path!(), "::", stringify!($name)), |arguments| {
                use $crate::ssh::{forward::Forwarded, wire};
                let (address, ($($arg,)*)): (_, ($($kind,)*)) = wire::decode(arguments)?;
                let $local = &<$target as Forwarded>::open(address)?;
                let reply: sendoff_store::Result<$reply> = $body;
                wire::encode(&reply?)
            }),
        )*];
    };
}

pub(crate) use forward;

/// The way to an agent, for the work in one folder.
#[derive(Clone)]
pub(crate) struct AgentClient {
    pub connection: &'static Connection,
    /// The folder as the user gave it. A relative path starts at the login's home.
    pub folder: PathBuf,
}

impl AgentClient {
    /// Only [`forward!`] calls this, so that both ends agree on the types.
    pub fn call<T: DeserializeOwned>(
        &self,
        operation: &str,
        class: RequestClass,
        repeat: Repeat,
        arguments: &impl Serialize,
    ) -> Result<T> {
        let token = (repeat != Repeat::Rerun)
            .then(|| (self.folder.clone(), format!("{}{}", id::generate(), id::generate())));
        let request = wire::encode(&AgentRequest::Run {
            operation: operation.into(),
            arguments: wire::encode(arguments)?.into(),
            once: token.clone().map(|token| (token, repeat)),
            released: self.connection.take_released(),
        })?;
        let reply = self.connection.ask(&self.folder, class, &request);
        if let Some(token) = token {
            self.connection.tell(&wire::encode(&AgentRequest::Forget(token))?);
        }
        wire::decode(&reply?)
    }
}

/// The operations of the agent as a whole always run there.
impl Forwarded for AgentClient {
    type Local = ();
    type Address = ();

    fn route(&self) -> Route<'_, (), ()> {
        Route::Remote(self, &())
    }

    fn open((): ()) -> Result<()> {
        Ok(())
    }
}
