package inspect

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

func TestARankingKeepsTheFirst(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 200 {
		items, limit := random.Perm(1+random.IntN(40)), 1+random.IntN(20)
		r := newRanking(limit, cmp.Compare[int])
		for _, item := range items {
			r.add(item)
		}
		first, truncated := r.result()
		slices.Sort(items)
		require.Equal(t, items[:min(limit, len(items))], first)
		require.Equal(t, len(items) > limit, truncated)
	}
}

func TestAQueryCoversEachPermittedKeyOnce(t *testing.T) {
	from := func(start, end string) keyspace.Range { return keyspace.Range{Start: start, End: end} }
	q := KeyQuery{Prefix: "b", Within: []keyspace.Range{from("bm", "bp"), from("a", "bd"), from("bb", "bc"), from("bc", "bf"), from("bo", ""), from("x", "y")}}
	require.Equal(t, []keyspace.Range{from("b", "bd"), from("bd", "bf"), from("bm", "bp"), from("bp", "c")}, q.ranges())
	require.Empty(t, KeyQuery{Within: []keyspace.Range{}}.ranges())
}
