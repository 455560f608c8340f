use super::*;
use crate::traffic::{Field, Span};

const SIDE: u128 = 600;

/// A union of random boxes over two fields, and the boxes themselves.
fn random(rng: &mut fastrand::Rng) -> (Traffic, Vec<[Span; 2]>) {
    let count = rng.usize(..5);
    let mut span = || {
        let (a, b) = (rng.u128(..SIDE), rng.u128(..SIDE));
        Span::new(a.min(b), a.max(b))
    };
    let boxes: Vec<_> = (0..count).map(|_| [span(), span()]).collect();
    let parts =
        boxes.iter().map(|[x, y]| &Field::PORT.within(&[*x]) & &Field::SOURCE_PORT.within(&[*y]));
    (Traffic::union_of(parts), boxes)
}

#[test]
fn the_algebra_agrees_with_testing_each_point() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let ((a, a_boxes), (b, b_boxes)) = (random(&mut rng), random(&mut rng));
        let c = random(&mut rng).0;
        assert_eq!(a.is_within_among(&b, &c), (&a & &b).is_within(&c));
        assert!(a.is_within_among(&b, &(&(&a & &b) | &c)));
        let first = Field::SOURCE_PORT.first;
        assert_eq!(a.for_any_among(&b, first), (&a & &b).for_any(&[Field::SOURCE_PORT]));
        let results = [&a | &b, &a & &b, &a - &b, !&a];
        let corners = a_boxes.iter().chain(&b_boxes).flat_map(|[x, y]| {
            [
                (x.first, y.last),
                (x.last + 1, y.first),
                (x.last, y.last + 1),
                (x.first.saturating_sub(1), y.first),
            ]
        });
        for (x, y) in corners {
            let holds = |boxes: &[[Span; 2]]| {
                boxes.iter().any(|[p, q]| {
                    (p.first..=p.last).contains(&x) && (q.first..=q.last).contains(&y)
                })
            };
            let (in_a, in_b) = (holds(&a_boxes), holds(&b_boxes));
            let point = &Field::PORT.is(x) & &Field::SOURCE_PORT.is(y);
            let found = results.each_ref().map(|result| point.is_within(result));
            assert_eq!(found, [in_a || in_b, in_a && in_b, in_a && !in_b, !in_a]);
        }
    }
}

#[test]
fn equal_sets_are_equal_however_they_were_built() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..200 {
        let (a, b) = (random(&mut rng).0, random(&mut rng).0);
        assert_eq!(!&(&a | &b), &!&a & &!&b);
        assert_eq!(&(&a - &b) | &(&a & &b), a);
    }
}

#[test]
fn nodes_are_freed_with_their_last_user() {
    let before = Traffic::nodes_in_use();
    let mut rng = fastrand::Rng::with_seed(3);
    let all = Traffic::union_of((0..20).map(|_| random(&mut rng).0));
    assert!(Traffic::nodes_in_use() > before);
    drop(all);
    assert_eq!(Traffic::nodes_in_use(), before);
}
