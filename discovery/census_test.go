package discovery

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// A history is a store that knows only how many tokens each revision has.
type history struct {
	t         *testing.T
	now       time.Time
	limit     int64
	alive     []int64
	compacted int64
	counts    int
}

func newHistory(t *testing.T, limit int64) *history {
	return &history{t: t, now: time.Unix(1_800_000_000, 0), limit: limit, alive: []int64{0, 0}}
}

func (h *history) rev() int64 { return int64(len(h.alive) - 1) }

func (h *history) write(tokens int64) int64 {
	h.alive = append(h.alive, h.alive[h.rev()]+tokens)
	return h.rev()
}

func (h *history) census() *census {
	return &census{read: func(_ context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
		h.counts++
		at := req.Revision
		if at == 0 {
			at = h.rev()
		}
		if at < h.compacted {
			return nil, rpctypes.ErrGRPCCompacted
		}
		return &pb.RangeResponse{Header: &pb.ResponseHeader{Revision: h.rev()}, Count: h.alive[at]}, nil
	}}
}

// begin does a mint up to its write. The function does the rest, and reports whether the token stays.
func (h *history) begin(c *census) func() bool {
	before, err := c.before(h.t.Context(), h.now, h.limit)
	require.NoError(h.t, err)
	if before.atMost >= h.limit {
		return func() bool { return false }
	}
	rev := h.write(1)
	return func() bool {
		after, err := c.after(h.t.Context(), h.now, h.limit, before, rev)
		require.NoError(h.t, err)
		if after.atMost > h.limit {
			h.write(-1)
		}
		return after.atMost <= h.limit
	}
}

func (h *history) mint(c *census) bool { return h.begin(c)() }

func TestTwoProxiesFillTheStoreExactlyWithFewCounts(t *testing.T) {
	h := newHistory(t, 10_000)
	proxies := []*census{h.census(), h.census()}
	for i := range h.limit {
		require.True(t, h.mint(proxies[i%2]))
		h.write(0)
	}
	for i := range 1000 {
		require.False(t, h.mint(proxies[i%2]))
	}
	require.Equal(t, h.limit, h.alive[h.rev()])
	require.Less(t, h.counts, 40, "each count halves what is left")

	h.now = h.now.Add(time.Second)
	h.write(-1)
	require.True(t, h.mint(proxies[0]), "a token has expired")
	require.False(t, h.mint(proxies[1]))
}

func TestTheFirstOfTwoMintsKeepsTheLastPlace(t *testing.T) {
	h := newHistory(t, 3)
	a, b := h.census(), h.census()
	require.True(t, h.mint(a))
	require.True(t, h.mint(b))
	h.write(0)
	first, second := h.begin(a), h.begin(b)
	require.EqualValues(t, 4, h.alive[h.rev()])
	require.True(t, first())
	require.False(t, second())
}

func TestACensusOutlastsWhatBreaksItsBound(t *testing.T) {
	for name, upset := range map[string]func(*history){
		"a restore": func(h *history) { h.alive = []int64{0, h.limit} },
		"an import": func(h *history) { h.write(h.limit); h.now = h.now.Add(recountInterval) },
	} {
		t.Run(name, func(t *testing.T) {
			h := newHistory(t, 100)
			c := h.census()
			require.True(t, h.mint(c))
			upset(h)
			require.False(t, h.mint(c))
		})
	}
}

func TestAMintWhoseRevisionIsCompactedIsCountedAtThePresent(t *testing.T) {
	h := newHistory(t, 2)
	c := h.census()
	require.True(t, h.mint(c))
	h.write(0)
	finish := h.begin(c)
	h.compacted = h.write(0)
	require.True(t, finish())
	require.False(t, h.mint(c))
}
