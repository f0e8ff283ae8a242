package mirror

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

func TestTheEndOfASessionDecidesTheStoresState(t *testing.T) {
	for name, c := range map[string]struct {
		from  storeState
		cause error
		to    storeState
		told  []string
	}{
		"a lost watch":                    {serving, io.EOF, serving, nil},
		"a refused credential":            {serving, upstream.ErrCredential, withheld, []string{"suspend"}},
		"a refused credential, once kept": {offered, upstream.ErrCredential, kept, []string{"suspend"}},
		"a compaction":                    {serving, errOvertaken, absent, []string{"suspend"}},
		"another history":                 {serving, errDiverged, absent, []string{"replace", "suspend"}},
		"a new prefix":                    {serving, errNewPrefix, absent, []string{"suspend"}},
		"a bad disk":                      {serving, ErrStore, absent, []string{"suspend"}},
		"a bad disk, once kept":           {kept, ErrStore, absent, []string{"suspend"}},
		// The second time is with the fault, which ends the streams.
		"a bad disk, before serving": {withheld, ErrStore, absent, []string{"suspend", "suspend"}},
	} {
		t.Run(name, func(t *testing.T) {
			store, err := NewStore(t.TempDir(), "")
			require.NoError(t, err)
			j := &journal{t: t}
			r := newReplicator(New(upstream.New(zap.NewNop()), zap.NewNop()), j)
			t.Cleanup(r.discard)
			r.replica = replica{state: c.from, store: store}
			if c.from.withSink() {
				r.publish(c.from)
			}
			j.entries = nil

			r.afterSession(c.cause)
			require.Equal(t, c.to, r.state)
			require.Equal(t, c.told, j.entries)
			require.ErrorIs(t, r.Fault(), c.cause)
			require.Equal(t, c.to == absent, r.store == nil)
			_, err = r.Store()
			require.Equal(t, c.to.withSink(), err == nil, "readers have the store just when the sink does")
		})
	}
}
