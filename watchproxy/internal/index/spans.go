package index

import (
	"bytes"
	"math/rand/v2"
)

// A span is a watched range, and a node of a treap ordered by key and then end.
type span struct {
	lanes lanes
	// at locates the key followed by the end. An empty end is no end.
	at, keySize, endSize uint32

	left, right uint32
	// furthest is the span in this subtree with the greatest end.
	furthest uint32
	// Invariant: no child has a higher priority.
	priority uint32
}

func (ix *Index) bounds(n uint32) (key, end []byte) {
	s := ix.spans.at(n)
	both := ix.arena.at(s.at, int(s.keySize+s.endSize))
	return both[:s.keySize], both[s.keySize:]
}

func (ix *Index) end(n uint32) []byte {
	_, end := ix.bounds(n)
	return end
}

func compareEnds(a, b []byte) int {
	if len(a) == 0 || len(b) == 0 {
		return len(b) - len(a)
	}
	return bytes.Compare(a, b)
}

func (ix *Index) compareSpan(key, end []byte, n uint32) int {
	otherKey, otherEnd := ix.bounds(n)
	if c := bytes.Compare(key, otherKey); c != 0 {
		return c
	}
	return compareEnds(end, otherEnd)
}

// reach recomputes a span's furthest from its children.
func (ix *Index) reach(n uint32) {
	s := ix.spans.at(n)
	s.furthest = n
	for _, child := range [...]uint32{s.left, s.right} {
		if child != 0 {
			if far := ix.spans.at(child).furthest; compareEnds(ix.end(far), ix.end(s.furthest)) > 0 {
				s.furthest = far
			}
		}
	}
}

// addSpan returns the range's span in the subtree at root, adding it if need be.
func (ix *Index) addSpan(root *uint32, key, end []byte) uint32 {
	if *root == 0 {
		n, s := ix.spans.take()
		*s = span{at: ix.arena.add(key, end), keySize: uint32(len(key)), endSize: uint32(len(end)), furthest: n, priority: rand.Uint32()}
		*root = n
		return n
	}
	top := *root
	s, order := ix.spans.at(top), ix.compareSpan(key, end, top)
	if order == 0 {
		return top
	}
	side := &s.right
	if order < 0 {
		side = &s.left
	}
	n := ix.addSpan(side, key, end)
	if added := ix.spans.at(n); *side == n && added.priority > s.priority {
		inner := &added.left
		if order < 0 {
			inner = &added.right
		}
		*side, *inner, *root = *inner, top, n
		ix.reach(top)
		ix.reach(n)
	} else if ix.spans.at(*side).furthest == n && compareEnds(end, ix.end(s.furthest)) > 0 {
		s.furthest = n
	}
	return n
}

// removeSpan takes span n out of the subtree at root.
func (ix *Index) removeSpan(root *uint32, n uint32) {
	s := ix.spans.at(*root)
	if *root == n {
		*root = ix.join(s.left, s.right)
		return
	}
	side := &s.right
	if key, end := ix.bounds(n); ix.compareSpan(key, end, *root) < 0 {
		side = &s.left
	}
	ix.removeSpan(side, n)
	if s.furthest == n {
		ix.reach(*root)
	}
}

// join merges two subtrees, where all of low comes before all of high.
func (ix *Index) join(low, high uint32) uint32 {
	if low == 0 || high == 0 {
		return low | high
	}
	top := high
	if l, h := ix.spans.at(low), ix.spans.at(high); l.priority > h.priority {
		top, l.right = low, ix.join(l.right, high)
	} else {
		h.left = ix.join(low, h.left)
	}
	ix.reach(top)
	return top
}
