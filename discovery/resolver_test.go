package discovery

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWhoseMemberListIsBelieved(t *testing.T) {
	// A peer is the ID of the one member that it lists, or 0 if it is down.
	for name, c := range map[string]struct {
		known, peers []uint64
		// want is for a proxy that is serving, and atStart for one that has just started.
		want, atStart uint64
	}{
		"the first, when nothing is known":  {nil, []uint64{0, 9, 2}, 9, 9},
		"ours, behind a stranger":           {[]uint64{1, 2, 3}, []uint64{9, 2, 0}, 2, 2},
		"not a stranger at one address":     {[]uint64{1, 2, 3}, []uint64{9, 0, 0}, 0, 9},
		"not two strangers":                 {[]uint64{1, 2, 3}, []uint64{9, 8, 0}, 0, 8},
		"a successor that has most of them": {[]uint64{1, 2, 3}, []uint64{9, 0, 9}, 9, 9},
	} {
		var known remembered
		for _, id := range c.known {
			known.add(id, []string{fmt.Sprint("http://client-", id)}, nil)
		}
		var peerURLs []string
		for _, id := range c.peers {
			peer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				if id == 0 {
					w.WriteHeader(http.StatusBadGateway)
					return
				}
				_, _ = fmt.Fprintf(w, `[{"id":%d,"clientURLs":["http://client-%[1]d"]}]`, id)
			}))
			t.Cleanup(peer.Close)
			peerURLs = append(peerURLs, peer.URL)
		}
		got, err := Resolver{}.askPeers(t.Context(), peerURLs, known, false)
		require.NoError(t, err, name)
		require.Equal(t, []uint64{c.atStart}, got.ids(), name)

		got, err = Resolver{}.askPeers(t.Context(), peerURLs, known, true)
		if c.want == 0 {
			require.Error(t, err, name)
			require.Equal(t, known, got, name)
		} else {
			require.NoError(t, err, name)
			require.Equal(t, []uint64{c.want}, got.ids(), name)
		}
	}
}
