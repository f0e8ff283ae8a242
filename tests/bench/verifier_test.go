package main

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// history returns a verifier of two watches, and three puts on the first one's topic.
func history(t *testing.T, w workload) (*verifier, []*mvccpb.Event) {
	t.Helper()
	l := newLedger(w, 3)
	var events []*mvccpb.Event
	for rev := int64(firstRevision); len(events) < 3; rev++ {
		seq, key, value, err := l.issue(0)
		require.NoError(t, err)
		require.Len(t, key, keySize)
		require.Len(t, value, defaultValueSize)
		require.NoError(t, l.settle(seq, rev))
		events = append(events, &mvccpb.Event{Kv: &mvccpb.KeyValue{Key: key, Value: value, ModRevision: rev}})
	}
	return newVerifier(l, 2), events
}

func TestVerifierWantsEachEventOnceAndInOrder(t *testing.T) {
	for name, test := range map[string]struct {
		order    []int
		err      string
		complete bool
	}{
		"all":          {order: []int{0, 1, 2}, complete: true},
		"behind":       {order: []int{0, 1}},
		"first missed": {order: []int{1, 2}, err: "dropped 1"},
		"one dropped":  {order: []int{0, 2}, err: "dropped 1"},
		"repeated":     {order: []int{0, 1, 1}, err: "repeated"},
		"reordered":    {order: []int{0, 2, 1}, err: "out of order"},
	} {
		t.Run(name, func(t *testing.T) {
			v, events := history(t, workload{prefixes: true})
			var err error
			for _, i := range test.order {
				if err = v.accept(0, events[i:i+1]); err != nil {
					break
				}
			}
			if err == nil {
				err = v.findGap()
			}
			if test.err == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, test.err)
			}
			require.Equal(t, test.complete, v.accepted.Load() == v.due())
		})
	}
}

func TestVerifierRefusesAnAlteredEvent(t *testing.T) {
	for name, alter := range map[string]func(*mvccpb.Event){
		"key":      func(e *mvccpb.Event) { e.Kv.Key[keySize-1]++ },
		"value":    func(e *mvccpb.Event) { e.Kv.Value[defaultValueSize-1]++ },
		"revision": func(e *mvccpb.Event) { e.Kv.ModRevision++ },
		"type":     func(e *mvccpb.Event) { e.Type = mvccpb.Event_DELETE },
		"empty":    func(e *mvccpb.Event) { e.Kv = nil },
	} {
		v, events := history(t, workload{})
		alter(events[0])
		require.Error(t, v.accept(0, events[:1]), name)
	}
}

func TestVerifierKnowsWhichWatchesAreDueAnEvent(t *testing.T) {
	v, events := history(t, workload{})
	require.ErrorContains(t, v.accept(1, events), "not asked for")

	v, events = history(t, workload{shared: true})
	require.NoError(t, v.accept(0, events))
	require.Less(t, v.accepted.Load(), v.due())
	require.NoError(t, v.accept(1, events))
	require.Equal(t, v.due(), v.accepted.Load())
}

func TestVerifierHoldsAWatchToItsStart(t *testing.T) {
	resumed := func() (*verifier, []*mvccpb.Event) {
		v, events := history(t, workload{})
		v.starts = []int64{events[1].Kv.ModRevision, firstRevision}
		return v, events
	}

	v, events := resumed()
	require.ErrorContains(t, v.accept(0, events), "before its start")

	v, events = resumed()
	require.NoError(t, v.accept(0, events[2:]))
	require.ErrorContains(t, v.findGap(), "dropped 1")

	v, events = resumed()
	require.NoError(t, v.accept(0, events[1:2]))
	require.NoError(t, v.findGap())
	require.NoError(t, v.accept(0, events[2:]))
	require.Equal(t, v.due(), v.accepted.Load())
}
