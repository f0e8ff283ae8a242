// Package inspect lists a cluster's clients, watches, leases and keys, for the admin routes and the
// console. It checks no permission, asks etcd nothing, and holds no lock for more than a short step.
package inspect

import "slices"

// A list has DefaultLimit entries unless its caller asks for others, and at most MaxLimit.
const (
	DefaultLimit = 1000
	MaxLimit     = 100_000
)

// A ranking keeps the first few, by some order, of very many.
type ranking[T any] struct {
	limit   int
	compare func(a, b T) int
	// kept has the first limit in order, once cut is set.
	kept []T
	cut  bool
}

func newRanking[T any](limit int, compare func(a, b T) int) *ranking[T] {
	return &ranking[T]{limit: limit, compare: compare, kept: []T{}}
}

func (r *ranking[T]) add(item T) {
	if r.cut && r.compare(item, r.kept[r.limit-1]) >= 0 {
		return
	}
	if r.kept = append(r.kept, item); len(r.kept) >= 2*r.limit {
		r.result()
	}
}

// result also reports whether any were left out.
func (r *ranking[T]) result() (first []T, truncated bool) {
	slices.SortFunc(r.kept, r.compare)
	if len(r.kept) > r.limit {
		r.kept, r.cut = r.kept[:r.limit], true
	}
	return r.kept, r.cut
}
