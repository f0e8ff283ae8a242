package httpwatch

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

func TestATimeoutIsADurationOrSeconds(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"": time.Minute, "0": 0, "30": 30 * time.Second, "0.5": time.Second / 2, "250ms": time.Second / 4, "1h": time.Hour,
	} {
		q, err := parseQuery("/c/", "timeout="+text, "")
		require.NoError(t, err, text)
		require.Equal(t, want, q.timeout, text)
	}
}

// A proxy of another release must read the cursors of this one.
func TestTheDigestOfAKeyNeverChanges(t *testing.T) {
	digest := hashItem(watchproxy.Item{Key: []byte("/config/colour"), Value: []byte("blue"), Revision: 2})
	require.Equal(t, "2-ef1dca8e3412e661", cursor{2, digest, true}.String())
}

func FuzzAQueryStaysInsideThePrefix(f *testing.F) {
	for _, query := range []string{"", "key=a&after=7", "after=7-00ff", "after=-7-", "prefix=../", "prefix=%ff%ff", "key=%00", "timeout=1e9", "after=9223372036854775807", "a;b"} {
		f.Add("/c/", query, "")
		f.Add("\xff", query, "12")
	}
	f.Fuzz(func(t *testing.T, root, rawQuery, lastEventID string) {
		q, err := parseQuery(root, rawQuery, lastEventID)
		if err != nil || root == "" {
			return
		}
		require.True(t, strings.HasPrefix(string(q.Key), root))
		require.LessOrEqual(t, len(q.Key), len(root)+maxKey)
		require.False(t, keyspace.Inverted(q.Key, q.End))
		if _, end := keyspace.Prefix(root); len(q.End) > 0 && string(end) != keyspace.Lowest {
			require.NotEqual(t, keyspace.Lowest, string(q.End))
			require.LessOrEqual(t, string(q.End), string(end))
		}
		require.Positive(t, q.After+1)
		again, ok := parseCursor(q.sent.String())
		require.True(t, ok)
		require.Equal(t, q.sent, again)
		require.True(t, q.timeout >= 0 && q.timeout <= maxTimeout)
	})
}
