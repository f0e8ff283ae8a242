package mirror

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// storeWithLives returns a store in which "a" comes and goes among writes to "b", and the changes
// of "a", newest first.
func storeWithLives(t *testing.T, random *rand.Rand) (*Store, []*mvccpb.Event) {
	t.Helper()
	s, err := NewStore(t.TempDir(), "")
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	live := map[string]*mvccpb.KeyValue{}
	write := func(key string, deletes bool) *mvccpb.Event {
		rev, old := s.Rev()+1, live[key]
		ev := &mvccpb.Event{Kv: &mvccpb.KeyValue{Key: []byte(key), ModRevision: rev}}
		if deletes && old != nil {
			ev.Type = mvccpb.Event_DELETE
			delete(live, key)
		} else {
			ev.Kv.CreateRevision, ev.Kv.Version, ev.Kv.Value = rev, old.GetVersion()+1, fmt.Append(nil, "at ", rev)
			if old != nil {
				ev.Kv.CreateRevision = old.CreateRevision
			}
			live[key] = ev.Kv
		}
		_, err := s.Apply([]*mvccpb.Event{ev})
		require.NoError(t, err)
		return ev
	}
	var changes []*mvccpb.Event
	gaps := []int{0, 0, 0, 1, probesPerRead - 1, probesPerRead, probesPerRead + 1, 2 * probesPerRead}
	for range 30 {
		for range gaps[random.IntN(len(gaps))] {
			write("b", false)
		}
		changes = append(changes, write("a", random.IntN(2) == 0))
	}
	slices.Reverse(changes)
	return s, changes
}

func summarize(events []*mvccpb.Event) (lines []string) {
	for _, ev := range events {
		lines = append(lines, fmt.Sprintf("%s %d v%d %q", ev.Type, ev.Kv.ModRevision, ev.Kv.Version, ev.Kv.Value))
	}
	return lines
}

// allVersions follows q to the end, and also returns the length of the longest answer.
func allVersions(t *testing.T, s *Store, q VersionQuery) (events []*mvccpb.Event, longest int) {
	t.Helper()
	for {
		page, err := s.Versions(t.Context(), q)
		require.NoError(t, err)
		events, longest = append(events, page.Events...), max(longest, len(page.Events))
		if page.Next == 0 {
			return events, longest
		}
		require.True(t, q.From == 0 || page.Next < q.From, "no progress from %d", q.From)
		q.From = page.Next
	}
}

func TestVersionsAreTheSameHoweverTheyAreCut(t *testing.T) {
	for seed := range uint64(8) {
		s, changes := storeWithLives(t, rand.New(rand.NewPCG(seed, 0)))
		for most, q := range map[int]VersionQuery{
			len(changes): {Limit: math.MaxInt, Bytes: math.MaxInt, Patience: time.Hour},
			3:            {Limit: 3, Bytes: math.MaxInt, Patience: time.Hour},
			2:            {Limit: math.MaxInt, Bytes: 1, Patience: time.Hour},
			1:            {Limit: math.MaxInt, Bytes: math.MaxInt},
		} {
			q.Key = []byte("a")
			events, longest := allVersions(t, s, q)
			require.Equal(t, summarize(changes), summarize(events), "seed %d, %+v", seed, q)
			require.LessOrEqual(t, longest, most)
		}
	}
}

func TestVersionsEndAtTheCompaction(t *testing.T) {
	s, changes := storeWithLives(t, rand.New(rand.NewPCG(1, 0)))
	q := VersionQuery{Key: []byte("a"), Limit: 4, Bytes: math.MaxInt, Patience: time.Hour}
	for i, at := range slices.Backward(changes) {
		require.NoError(t, s.Compact(at.Kv.ModRevision))
		kept := changes[:i+1]
		if at.Type == mvccpb.Event_DELETE {
			kept = changes[:i]
		}
		events, _ := allVersions(t, s, q)
		require.Equal(t, summarize(kept), summarize(events))
	}
}

func TestAKeyThatNeverExistedHasNoVersions(t *testing.T) {
	s, _ := storeWithLives(t, rand.New(rand.NewPCG(1, 0)))
	events, _ := allVersions(t, s, VersionQuery{Key: []byte("c"), Limit: 1, Bytes: 1})
	require.Empty(t, events)
}
