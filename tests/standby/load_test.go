package standby

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const loadPrefix = "load/"

// A write is of a key that is written once.
type write struct {
	key      string
	revision int64
}

// A load writes through some nodes, and watches on each. The watches are raw
// streams, since clientv3 would hide one that broke.
type load struct {
	t       *testing.T
	nodes   []*node
	stop    context.CancelFunc
	writing sync.WaitGroup

	mu           sync.Mutex
	acknowledged []write
	seen         map[*node][]write
	broken       map[*node]error
}

func startLoad(t *testing.T, nodes []*node) *load {
	t.Helper()
	l := &load{t: t, nodes: nodes, seen: map[*node][]write{}, broken: map[*node]error{}}
	for _, n := range nodes {
		l.watch(n)
	}
	var ctx context.Context
	ctx, l.stop = context.WithCancel(t.Context())
	l.writing.Go(func() {
		pace := time.NewTicker(20 * time.Millisecond)
		defer pace.Stop()
		for i := 0; ctx.Err() == nil; i++ {
			<-pace.C
			key := fmt.Sprint(loadPrefix, i)
			brief, cancel := context.WithTimeout(ctx, callTimeout)
			resp, err := nodes[i%len(nodes)].client.Put(brief, key, "")
			if cancel(); err == nil {
				l.mu.Lock()
				l.acknowledged = append(l.acknowledged, write{key, resp.Header.Revision})
				l.mu.Unlock()
			}
		}
	})
	l.awaitWrites()
	return l
}

func (l *load) watch(n *node) {
	l.t.Helper()
	stream, err := pb.NewWatchClient(rig.Conn(l.t, n.Addr)).Watch(l.t.Context())
	require.NoError(l.t, err)
	require.NoError(l.t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{
		CreateRequest: &pb.WatchCreateRequest{Key: []byte(loadPrefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(loadPrefix))},
	}}))
	created, err := stream.Recv()
	require.NoError(l.t, err)
	require.True(l.t, created.Created && !created.Canceled, created)
	go func() {
		for {
			resp, err := stream.Recv()
			if resp.GetCanceled() {
				err = fmt.Errorf("cancelled: %v", resp)
			}
			l.mu.Lock()
			for _, event := range resp.GetEvents() {
				l.seen[n] = append(l.seen[n], write{string(event.Kv.Key), event.Kv.ModRevision})
			}
			l.broken[n] = err
			if l.mu.Unlock(); err != nil {
				return
			}
		}
	}()
}

func (l *load) count() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.acknowledged)
}

func (l *load) awaitWrites() {
	l.t.Helper()
	enough := l.count() + 20
	eventually(l.t, "writes to be acknowledged", func() bool { return l.count() >= enough })
}

// verify ends the load, and compares it with what a member holds.
func (l *load) verify(member *clientv3.Client) {
	l.t.Helper()
	l.awaitWrites()
	l.stop()
	l.writing.Wait()
	last := putEventually(l.t, member, loadPrefix+"last", "")
	var stored []write
	for _, kv := range retry(l.t, "the keys", func(ctx context.Context) (*clientv3.GetResponse, error) {
		return member.Get(ctx, loadPrefix, clientv3.WithPrefix(), clientv3.WithRev(last), clientv3.WithSort(clientv3.SortByModRevision, clientv3.SortAscend))
	}).Kvs {
		stored = append(stored, write{string(kv.Key), kv.ModRevision})
	}
	require.Subset(l.t, stored, l.acknowledged, "an acknowledged write is lost")

	for _, n := range l.nodes {
		var seen []write
		eventually(l.t, "the last write on "+n.name, func() bool {
			l.mu.Lock()
			defer l.mu.Unlock()
			require.NoError(l.t, l.broken[n], "the watch on %s", n.name)
			seen = slices.Clone(l.seen[n])
			return slices.Contains(seen, stored[len(stored)-1])
		})
		// A put of the last key that timed out may have been carried out too.
		seen = slices.DeleteFunc(seen, func(w write) bool { return w.revision > last || w.key == loadPrefix+"last" && w.revision != last })
		require.Equal(l.t, stored, seen, "the watch on %s", n.name)
	}
}
