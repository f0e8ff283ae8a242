package keyspace

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRangesAgreeWithTheirKeys(t *testing.T) {
	bounds := []string{"a", "a\x00", "ab", "b", "\xff"}
	keys := append([]string{"\xff\xff", "a\x00\x00", "aa", "c"}, bounds...)
	ends := append([]string{"", Lowest}, bounds...)
	random := rand.New(rand.NewPCG(1, 1))
	pick := func() (key, end []byte) {
		for key == nil || Inverted(key, end) {
			key, end = []byte(bounds[random.IntN(len(bounds))]), []byte(ends[random.IntN(len(ends))])
		}
		return key, end
	}
	for range 2000 {
		a := RangeOf(pick())
		key, end := pick()
		b := RangeOf(key, end)
		both, ok := a.Intersect(b)
		shared := slices.ContainsFunc(keys, func(k string) bool { return a.Holds(k) && b.Holds(k) })
		require.Equal(t, shared, ok, "%q %q", a, b)
		require.Equal(t, shared, a.Meets(key, end), "%q %q", a, b)
		for _, k := range keys {
			require.Equal(t, a.Holds(k) && b.Holds(k), both.Holds(k))
		}
	}
}

func TestTextShowsBytesThatAreNotUTF8(t *testing.T) {
	require.Equal(t, "é\\xff\ufffd", Text("é\xff\ufffd").String())
}
