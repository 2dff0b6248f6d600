//! A snapshot is refused with a typed error, or is stored again as it was, and can be fed.

#![no_main]

use std::sync::Arc;

use hilt_core::Fact;
use hilt_fuzz::accepted;
use hilt_graph::{Graph, NewNode};
use hilt_runtime::{Feed, Fetch, Options, Session, Snapshot};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(snapshot) = accepted(Snapshot::from_bytes(bytes)) else { return };
    let stored = snapshot.to_bytes().unwrap();
    assert_eq!(Snapshot::from_bytes(&stored).unwrap().to_bytes().unwrap(), stored);
    let session = Session::new(Arc::new(Graph::default()), Options::default()).unwrap();
    for (_, value) in snapshot.values() {
        let state =
            session.graph().add(NewNode::placeholder(Fact::new(value.dtype(), None))).unwrap().output(0);
        session.run(&[Fetch::Keep(state)], &[(state, Feed::Host(value.clone()))]).unwrap();
    }
});
