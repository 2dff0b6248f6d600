//! Finding the loops and branches of TensorFlow 1, in which they are only paths that values take.
//!
//! A loop is a frame: what lies between the `Enter`s of one name and their `Exit`s. A node is in a branch if
//! it depends on one side of a `Switch`, and no `Merge` has joined the sides since. The `Switch`es whose
//! values meet make one choice.

use std::collections::HashMap;

use hilt_core::{Result, ensure, error};

use super::proto::Node;
use super::wiring::{Links, Port};
use crate::sort::sorted;

/// The deepest that branches, and that loops and calls, are nested.
pub const MAX_DEPTH: usize = 32;

/// What is read as one: a node, or a whole loop.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Unit {
    Node(usize),
    Loop(usize),
}

/// The `Switch`es that a node is behind, outermost first, each with the output that it follows.
pub type Guard = Vec<(usize, usize)>;

#[derive(Default)]
pub struct Frame {
    parent: usize,
    depth: usize,
    pub enters: Vec<usize>,
    pub exits: Vec<usize>,
    /// Each after those that it needs. It has no `Enter` or `Exit`.
    pub units: Vec<Unit>,
    pub guard: Guard,
}

#[derive(Default)]
pub struct Flow {
    /// The first is the whole graph.
    pub frames: Vec<Frame>,
    /// For a `Merge`, the guard is that of its result.
    pub guards: Vec<Guard>,
    /// Of each `Merge` of a choice: one of its `Switch`es, and the side that each input is.
    pub merges: HashMap<usize, (usize, Vec<usize>)>,
    /// Nodes that are in no one loop or branch. Only a run that needs one fails.
    pub strays: HashMap<usize, &'static str>,
    /// Of each node: its first output, or what that only passes on.
    origins: Vec<Port>,
    /// A forest in which each choice is a tree of `Switch`es, with the number in each.
    choices: Vec<(usize, usize)>,
}

/// The op of `node`, in which a form for references or for many sides is the plain one.
pub fn role(node: &Node) -> &str {
    const PLAIN: [&str; 6] = ["Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch"];
    let plain = node.op.strip_prefix("Ref").filter(|op| PLAIN.contains(op));
    plain.unwrap_or(if node.op == "_SwitchN" { "Switch" } else { &node.op })
}

impl Flow {
    pub fn new(nodes: &[Node], links: &[Links]) -> Result<Flow> {
        let forward = |node: usize| {
            let goes_back =
                |&source: &usize| role(&nodes[source]) == "NextIteration" && role(&nodes[node]) == "Merge";
            links[node].sources().filter(|source| !goes_back(source)).collect::<Vec<_>>()
        };
        let cycle = |node: usize| error!(InvalidArgument, "node {:?} depends on itself", nodes[node].name);
        let order = sorted(&Vec::from_iter(0..nodes.len()), forward).map_err(cycle)?;
        let mut flow = Flow {
            frames: vec![Frame::default()],
            guards: vec![Guard::new(); nodes.len()],
            origins: (0..nodes.len()).map(|node| Port::Output(node, 0)).collect(),
            choices: (0..nodes.len()).map(|node| (node, 1)).collect(),
            ..Flow::default()
        };
        // The frame that each node's outputs are in, and the unit that gives them there.
        let mut homes = vec![(0, Unit::Node(0)); nodes.len()];
        let mut named: HashMap<(usize, &[u8]), usize> = HashMap::new();
        for &node in &order {
            let sources = forward(node);
            let mut frame = sources.first().map_or(0, |&source| homes[source].0);
            let (op, first) = (role(&nodes[node]), links[node].inputs.first());
            let lacks_input = first.is_none()
                && ["Enter", "Exit", "Switch", "Merge", "NextIteration", "LoopCond"].contains(&op);
            if sources.iter().any(|&source| homes[source].0 != frame)
                || (op == "Exit" && frame == 0)
                || lacks_input
            {
                flow.strays.insert(node, "its inputs are not those of one loop");
                frame = 0;
            }
            homes[node] = (frame, Unit::Node(node));
            match (op, first) {
                _ if flow.strays.contains_key(&node) => flow.frames[0].units.push(Unit::Node(node)),
                ("Enter", _) => {
                    let name = nodes[node].attr.get("frame_name").and_then(|name| name.s.as_deref());
                    let inner = *named.entry((frame, name.unwrap_or_default())).or_insert(flow.frames.len());
                    if inner == flow.frames.len() {
                        let depth = flow.frames[frame].depth + 1;
                        ensure!(depth <= MAX_DEPTH, "loops are nested more than {MAX_DEPTH} deep");
                        flow.frames[frame].units.push(Unit::Loop(inner));
                        flow.frames.push(Frame { parent: frame, depth, ..Frame::default() });
                    }
                    flow.frames[inner].enters.push(node);
                    homes[node].0 = inner;
                }
                ("Exit", _) => {
                    flow.frames[frame].exits.push(node);
                    homes[node] = (flow.frames[frame].parent, Unit::Loop(frame));
                }
                ("Identity" | "Switch", Some(&input)) => {
                    flow.origins[node] = flow.origin(nodes, input);
                    flow.frames[frame].units.push(Unit::Node(node));
                }
                _ => flow.frames[frame].units.push(Unit::Node(node)),
            }
        }
        for frame in 0..flow.frames.len() {
            let needs = |unit| {
                let sources = match unit {
                    Unit::Node(node) if flow.strays.contains_key(&node) => Vec::new(),
                    Unit::Node(node) => forward(node),
                    Unit::Loop(inner) => {
                        flow.frames[inner].enters.iter().flat_map(|&enter| forward(enter)).collect()
                    }
                };
                let is_unit =
                    |&source: &usize| role(&nodes[source]) != "Enter" || flow.strays.contains_key(&source);
                sources.into_iter().filter(is_unit).map(|source| homes[source].1).collect()
            };
            let units = sorted(&flow.frames[frame].units, needs).map_err(|unit| match unit {
                Unit::Node(node) => cycle(node),
                Unit::Loop(inner) => cycle(flow.frames[inner].enters[0]),
            })?;
            units.iter().try_for_each(|&unit| flow.place(nodes, links, unit))?;
            flow.frames[frame].units = units;
        }
        Ok(flow)
    }

    /// The tensor that `port` is, before any `Identity` or `Switch`.
    pub fn origin(&self, nodes: &[Node], port: Port) -> Port {
        match port {
            Port::Output(node, _) if matches!(role(&nodes[node]), "Identity" | "Switch") => {
                self.origins[node]
            }
            port => port,
        }
    }

    /// Whether `node` is a `Switch` that makes a choice, rather than ending a loop.
    pub fn chooses(&self, nodes: &[Node], links: &[Links], node: usize) -> bool {
        let ends_loop =
            |port| matches!(self.origin(nodes, port), Port::Output(from, _) if nodes[from].op == "LoopCond");
        role(&nodes[node]) == "Switch"
            && matches!(links[node].inputs[..], [_, predicate] if !ends_loop(predicate))
    }

    /// One `Switch` that stands for all those of a choice.
    pub fn choice(&self, mut switch: usize) -> usize {
        while self.choices[switch].0 != switch {
            switch = self.choices[switch].0;
        }
        switch
    }

    /// Makes two `Switch`es one choice, if they have one predicate.
    fn join(&mut self, nodes: &[Node], links: &[Links], switches: [usize; 2]) -> bool {
        let [a, b] = switches.map(|switch| self.origin(nodes, links[switch].inputs[1]));
        let mut trees = switches.map(|switch| self.choice(switch));
        trees.sort_by_key(|&tree| self.choices[tree].1);
        if a == b && trees[0] != trees[1] {
            self.choices[trees[0]].0 = trees[1];
            self.choices[trees[1]].1 += self.choices[trees[0]].1;
        }
        a == b
    }

    /// The guard of what needs both, if they can hold together.
    fn both(&mut self, nodes: &[Node], links: &[Links], a: Guard, b: Guard) -> Option<Guard> {
        let agree = a.iter().zip(&b).all(|(a, b)| a.1 == b.1 && self.join(nodes, links, [a.0, b.0]));
        agree.then_some(if a.len() >= b.len() { a } else { b })
    }

    fn guard_of(&self, nodes: &[Node], links: &[Links], port: Port) -> Guard {
        let Port::Output(node, index) = port else { return Guard::new() };
        let side = self.chooses(nodes, links, node) && !self.strays.contains_key(&node);
        self.guards[node].iter().copied().chain(side.then_some((node, index))).collect()
    }

    /// The guard of a `Merge` of the sides of one choice. Its control inputs may be in those sides too.
    fn merge(&mut self, nodes: &[Node], links: &[Links], node: usize) -> Option<Guard> {
        let mut guard = self.guard_of(nodes, links, links[node].inputs[0]);
        let (switch, mut sides) = (guard.pop()?.0, Vec::new());
        for &port in &links[node].inputs {
            let mut input_guard = self.guard_of(nodes, links, port);
            let (other, side) = input_guard.pop()?;
            (input_guard.len() == guard.len() && self.join(nodes, links, [switch, other])).then_some(())?;
            guard = self.both(nodes, links, guard, input_guard)?;
            sides.push(side);
        }
        for &control in &links[node].controls {
            let mut control_guard = self.guards[control].clone();
            if control_guard.len() > guard.len() {
                let (other, _) = control_guard.pop()?;
                (control_guard.len() == guard.len() && self.join(nodes, links, [switch, other]))
                    .then_some(())?;
            }
            guard = self.both(nodes, links, guard, control_guard)?;
        }
        self.merges.insert(node, (switch, sides));
        Some(guard)
    }

    /// Works out the guard of `unit`.
    fn place(&mut self, nodes: &[Node], links: &[Links], unit: Unit) -> Result<()> {
        let members = match unit {
            Unit::Node(node) if self.strays.contains_key(&node) => return Ok(()),
            Unit::Node(node) => vec![node],
            Unit::Loop(frame) => self.frames[frame].enters.clone(),
        };
        let repeats =
            |port: &Port| matches!(*port, Port::Output(source, _) if role(&nodes[source]) == "NextIteration");
        let guard = match (role(&nodes[members[0]]), &links[members[0]].inputs[..]) {
            ("Merge", inputs) if inputs.iter().any(repeats) => Some(Guard::new()),
            ("Merge", [_, _, ..]) => self.merge(nodes, links, members[0]),
            _ => {
                let inputs = members.iter().flat_map(|&node| &links[node].inputs);
                let controls = members.iter().flat_map(|&node| &links[node].controls);
                let all = inputs
                    .map(|&port| self.guard_of(nodes, links, port))
                    .chain(controls.map(|&node| self.guards[node].clone()));
                Vec::from_iter(all).into_iter().try_fold(Guard::new(), |a, b| self.both(nodes, links, a, b))
            }
        };
        let stray = "it joins branches that are not nested in one another";
        self.strays.extend(guard.is_none().then_some((members[0], stray)));
        let guard = guard.unwrap_or_default();
        ensure!(guard.len() < MAX_DEPTH, "branches are nested more than {MAX_DEPTH} deep");
        match unit {
            Unit::Node(node) => self.guards[node] = guard,
            Unit::Loop(frame) => {
                self.frames[frame].exits.iter().for_each(|&exit| self.guards[exit] = guard.clone());
                self.frames[frame].guard = guard;
            }
        }
        Ok(())
    }
}
