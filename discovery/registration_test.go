package discovery

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/config"
)

// FuzzParseMember checks that etcd can start from any two registrations that one
// token admits. Its v3 client trims each value, and its v2 client does not.
func FuzzParseMember(f *testing.F) {
	f.Add("a=http://127.0.0.1:1", "b=https://[::1]:2,b=unix:///run/b")
	f.Add("a=http://127.0.0.1:1", "a=http://127.0.0.1:2")
	f.Add("a=http://127.0.0.1:1", "b=http://127.0.0.1:1")
	f.Add(" a=http://127.0.0.1:1, ", "b=http://127.0.0.1:2")
	f.Add("a=http://127.0.0.1:1,a=http://127.0.0.1:1", "=")
	f.Fuzz(func(t *testing.T, first, second string) {
		a, err := parseMember("1", first)
		if err != nil {
			require.ErrorIs(t, err, errInvalid)
			return
		}
		b, err := parseMember("2", second)
		if err != nil || (&token{Size: 2, Members: []member{a}}).admits(b) != nil {
			return
		}
		for _, list := range []string{first + "," + second, strings.TrimSpace(first) + "," + strings.TrimSpace(second)} {
			cluster, err := types.NewURLsMap(list)
			require.NoError(t, err)
			require.Len(t, cluster, 2)
			require.Equal(t, a.PeerURLs, cluster[a.Name].StringSlice())
			require.Equal(t, b.PeerURLs, cluster[b.Name].StringSlice())
			require.False(t, config.CheckDuplicateURL(cluster))
		}
	})
}

func TestPeerURLsClashByAddress(t *testing.T) {
	for _, c := range []struct {
		first, second string
		want          error
	}{
		{"a=http://host:1", "b=https://HOST:1", errClash},
		{"a=http://host:1,a=http://host:2", "b=http://host:3,b=http://host:2", errClash},
		{"a=http://host:1", "b=http://host:10", nil},
		{"a=unix:/run/a", "b=unix:/run/b", nil},
	} {
		a, err := parseMember("1", c.first)
		require.NoError(t, err)
		b, err := parseMember("2", c.second)
		require.NoError(t, err)
		require.ErrorIs(t, (&token{Size: 2, Members: []member{a}}).admits(b), c.want, c.second)
	}
}
