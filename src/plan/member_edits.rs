//! Changing the members of a set, at a cost that hardly depends on how many of them stay.

use std::sync::Arc;

use crate::ruleset::{Element, Set};

/// Which of a set's differences to make.
#[derive(Clone, Copy, Default)]
pub struct MemberEdits {
    pub add: bool,
    pub remove_ours: bool,
    pub remove_hand: bool,
}

impl MemberEdits {
    pub fn apply(self, set: &mut Set, wanted: &Set) {
        let [live_only, wanted_only] = unmatched(set, wanted);
        let (have, want) = (live_only.spans(), wanted_only.spans());
        // These are written as the source writes them. Other live members keep what is left of them.
        let stated: Vec<_> = want
            .iter()
            .copied()
            .filter(|span| self.add || span.without(&have).is_empty())
            .collect();
        let mut elements: Vec<_> = stated.iter().copied().map(Element::member).collect();
        for element in live_only.elements.iter() {
            let is_removed = if element.ours { self.remove_ours } else { self.remove_hand };
            let Some(span) = element.span() else {
                elements.extend((!is_removed).then(|| element.clone()));
                continue;
            };
            let kept = span.without(&if is_removed { span.without(&want) } else { Vec::new() });
            elements.extend(
                kept.into_iter()
                    .flat_map(|part| part.without(&stated))
                    .map(|part| element.narrowed(part)),
            );
        }
        let has_comments = set.elements.iter().any(|element| !element.attrs().is_empty());
        set.elements = match elements == *wanted_only.elements && !has_comments {
            true => wanted.elements.clone(),
            false => with_matched(elements, set, wanted),
        };
    }
}

/// Each set without the members that the other has too. In a large set, few are left.
pub fn unmatched(a: &Set, b: &Set) -> [Set; 2] {
    [(a, b), (b, a)].map(|(set, other)| {
        let only = matching(set, other).filter(|(_, has)| !has).map(|(member, _)| member.clone());
        Set { elements: Arc::new(only.collect()), ..set.clone() }
    })
}

/// `elements` and the members of `live` that `wanted` has too, in order.
pub fn with_matched(mut elements: Vec<Element>, live: &Set, wanted: &Set) -> Arc<Vec<Element>> {
    let matched = matching(live, wanted).filter(|(_, has)| *has);
    elements.reserve_exact(live.elements.len());
    elements.extend(matched.map(|(member, _)| member.clone().into_ours()));
    elements.sort_by_key(Element::order);
    Arc::new(elements)
}

/// Each member of `set`, and whether `other` has one with exactly its addresses.
fn matching<'a>(set: &'a Set, other: &'a Set) -> impl Iterator<Item = (&'a Element, bool)> {
    let mut others = other.elements.iter().filter_map(Element::span).peekable();
    set.elements.iter().map(move |member| {
        let Some(span) = member.span() else { return (member, false) };
        while others.next_if(|other| other.first < span.first).is_some() {}
        (member, others.next_if_eq(&span).is_some())
    })
}
