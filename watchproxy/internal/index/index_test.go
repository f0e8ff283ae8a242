package index

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// A modelWatch is a watch as a list would hold it.
type modelWatch struct {
	ref      Ref
	set      int
	id       int64
	key, end string
	lane     Lane
	retired  bool
}

func (w *modelWatch) holds(key string) bool {
	if w.end == "" {
		return key == w.key
	}
	return key >= w.key && (w.end == "\x00" || key < w.end)
}

type model struct {
	ix      Index
	sets    [2]Set
	watches []*modelWatch
}

// keyGen makes keys that often collide, in each of the arena's kinds of block.
var keyGen = rapid.Custom(func(t *rapid.T) string {
	head := rapid.SliceOfN(rapid.SampledFrom([]byte{0, 'a', 'b', 0xff}), 1, 2).Draw(t, "head")
	return string(head) + strings.Repeat("x", rapid.SampledFrom([]int{0, 0, 0, 7, 255, arenaLargest - 1}).Draw(t, "padding"))
})

func (m *model) add(t *rapid.T) {
	w := &modelWatch{
		set: rapid.IntRange(0, 1).Draw(t, "set"), id: rapid.Int64().Draw(t, "id"), key: keyGen.Draw(t, "key"),
		end: rapid.OneOf(rapid.Just(""), rapid.Just("\x00"), keyGen, keyGen).Draw(t, "end"),
	}
	if w.end != "" && w.end != "\x00" && w.end <= w.key {
		w.key, w.end = w.end, w.key+"\x00"
	}
	taken := slices.ContainsFunc(m.watches, func(o *modelWatch) bool { return o.set == w.set && o.id == w.id })
	require.Equal(t, taken, m.ix.Find(&m.sets[w.set], w.id) != 0)
	if !taken {
		w.ref, _ = m.ix.Add(&m.sets[w.set], w.id, []byte(w.key), []byte(w.end))
		require.Equal(t, SizeOf([]byte(w.key), []byte(w.end)), m.ix.Size(w.ref))
		m.watches = append(m.watches, w)
	}
}

// onOne makes an action on a watch that exists.
func (m *model) onOne(f func(*modelWatch)) func(*rapid.T) {
	return func(t *rapid.T) {
		if len(m.watches) == 0 {
			t.Skip()
		}
		f(m.watches[rapid.IntRange(0, len(m.watches)-1).Draw(t, "watch")])
	}
}

func (m *model) check(t *rapid.T) {
	key := keyGen.Draw(t, "changed")
	for lane := range Lanes {
		var want []Ref
		ranges := map[[2]string]bool{}
		for _, w := range m.watches {
			if !w.retired && w.lane == lane && w.holds(key) {
				want, ranges[[2]string{w.key, w.end}] = append(want, w.ref), true
			}
		}
		slices.Sort(want)
		require.Equal(t, want, matching(&m.ix, key, lane))
		require.Len(t, targets(&m.ix, key, lane, rapid.IntRange(1, 9).Draw(t, "budget")), len(ranges), "equal ranges share a target")
	}
	for i := range m.sets {
		want, got := map[Ref]int64{}, map[Ref]int64{}
		for _, w := range m.watches {
			if w.set == i {
				want[w.ref] = w.id
				require.Equal(t, w.ref, m.ix.Find(&m.sets[i], w.id))
			}
		}
		for ref, w := range m.ix.Walk(&m.sets[i], 0, m.sets[i].Buckets()) {
			got[ref] = w.ID()
		}
		require.Equal(t, want, got)
		require.Equal(t, len(want), m.sets[i].Len())
	}
}

// targets searches in parts that have the given budget.
func targets(ix *Index, key string, lane Lane, budget int) (found []Target) {
	var search Search
	for done := false; !done; {
		found, done = ix.Match(found, []byte(key), lane, &search, new(budget))
	}
	return found
}

func matching(ix *Index, key string, lane Lane) []Ref {
	var refs []Ref
	for _, target := range targets(ix, key, lane, 100) {
		for ix.Begin(target, lane); ix.Cursor(lane) != 0; ix.Advance(lane) {
			refs = append(refs, ix.Cursor(lane))
		}
	}
	slices.Sort(refs)
	return refs
}

func TestIndexMatchesWhatAListWould(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := new(model)
		for range rapid.IntRange(0, 60).Draw(t, "initial") {
			m.add(t)
		}
		t.Repeat(map[string]func(*rapid.T){
			"":    m.check,
			"add": m.add,
			"move": m.onOne(func(w *modelWatch) {
				if !w.retired {
					w.lane = (w.lane + 1) % Lanes
					m.ix.Move(w.ref, w.lane)
				}
			}),
			"retire": m.onOne(func(w *modelWatch) {
				w.retired = true
				m.ix.Retire(w.ref)
			}),
			"remove": m.onOne(func(w *modelWatch) {
				m.ix.Remove(&m.sets[w.set], w.ref)
				m.watches = slices.DeleteFunc(m.watches, func(o *modelWatch) bool { return o == w })
			}),
		})
	})
}

func TestACursorOutlastsTheWatchThatItIsOn(t *testing.T) {
	var (
		ix  Index
		set Set
	)
	for id := range int64(4) {
		ix.Add(&set, id, []byte("k"), nil)
	}
	order := matching(&ix, "k", Live)
	slices.Reverse(order)
	ix.Begin(targets(&ix, "k", Live, 1)[0], Live)
	ix.Remove(&set, order[0])
	ix.Move(order[1], Aside)
	ix.Add(&set, 9, []byte("k"), nil)
	for _, want := range order[2:] {
		require.Equal(t, want, ix.Cursor(Live))
		ix.Advance(Live)
	}
	require.Zero(t, ix.Cursor(Live))
}

func heldChunks[T any](s *slab[T]) int {
	return len(slices.DeleteFunc(slices.Clone(s.chunks), func(c *[chunkSize]T) bool { return c == nil }))
}

func TestMemoryIsGivenBackBesideAWatchThatStays(t *testing.T) {
	const n = 5 * chunkSize
	var (
		ix           Index
		wave, steady Set
	)
	stays, _ := ix.Add(&steady, 1, []byte("stays"), nil)
	for round := range 3 {
		key := func(i int) string { return fmt.Sprintf("%0*d", 20*(1+round), i) }
		for i := range n {
			var end []byte
			if i%2 == 0 {
				end = []byte(key(i + 1))
			}
			ix.Add(&wave, int64(i), []byte(key(i)), end)
		}
		last := ix.Find(&wave, n-1)
		for i := range n {
			ref := ix.Find(&wave, int64(i))
			require.Equal(t, []Ref{ref}, matching(&ix, key(i), Live))
			ix.Remove(&wave, ref)
		}
		require.Nil(t, ix.Active(last))
		require.Equal(t, []Ref{stays}, matching(&ix, "stays", Live))
		require.Equal(t, []int{1, 1, 1}, []int{heldChunks(&ix.watches), heldChunks(&ix.points), heldChunks(&ix.spans)})
		require.Less(t, cap(ix.byKey.buckets), 10)
		for _, class := range ix.arena.classes {
			for _, chunk := range class.chunks[min(1, len(class.chunks)):] {
				require.Nil(t, chunk)
			}
		}
	}
}
