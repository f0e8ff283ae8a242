package cluster

import (
	"context"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// An etcd is a cluster of one member in this process. Its key "name" holds its name.
type etcd struct {
	kv   clientv3.KV
	addr string
}

func startEtcd(t *testing.T, name string) etcd {
	addr := rig.Addr(t)
	client, peer := []url.URL{{Scheme: "http", Host: addr}}, []url.URL{{Scheme: "http", Host: rig.Addr(t)}}
	cfg := embed.NewConfig()
	cfg.Dir, cfg.UnsafeNoFsync, cfg.TickMs, cfg.ElectionMs = t.TempDir(), true, 10, 100
	cfg.ListenClientUrls, cfg.AdvertiseClientUrls, cfg.ListenPeerUrls, cfg.AdvertisePeerUrls = client, client, peer, peer
	cfg.InitialCluster, cfg.ZapLoggerBuilder = cfg.InitialClusterFromName(cfg.Name), embed.NewZapLoggerBuilder(zap.NewNop())
	started, err := embed.StartEtcd(cfg)
	require.NoError(t, err)
	t.Cleanup(started.Close)
	// Once a call has been answered, etcd has started all its goroutines.
	e := etcd{rig.Client(t, addr), addr}
	e.put(t, "name", name)
	return e
}

func (e etcd) put(t *testing.T, key, value string) {
	_, err := e.kv.Put(t.Context(), key, value)
	require.NoError(t, err)
}

func configFor(t *testing.T, addr string) Config {
	endpoints, err := upstream.ParseEndpoints([]string{addr}, false)
	require.NoError(t, err)
	// The directory is made only by a mirror that runs.
	return Config{Upstream: upstream.Config{Endpoints: endpoints}, Mirror: mirror.Settings{Dir: filepath.Join(t.TempDir(), "mirror")}}
}

func newCluster(t *testing.T) *Cluster {
	c := New("test", zap.NewNop())
	t.Cleanup(c.Close)
	return c
}

// awaitValue waits until the cluster is ready, and its mirror has a value for a key.
func awaitValue(t *testing.T, c *Cluster, key, value string) *mirror.Store {
	t.Helper()
	var store *mirror.Store
	rig.Eventually(t, "the mirror to have "+key+"="+value, func() bool {
		var err error
		store, _, err = c.Mirror.Barrier(t.Context())
		if err != nil || c.Fault() != nil {
			return false
		}
		resp, err := store.Range(t.Context(), &pb.RangeRequest{Key: []byte(key)})
		return err == nil && len(resp.Kvs) == 1 && string(resp.Kvs[0].Value) == value
	})
	return store
}

func TestANewClusterRunsNothingAndIsNotReady(t *testing.T) {
	before := goleak.IgnoreCurrent()
	c := newCluster(t)
	goleak.VerifyNone(t, before)
	require.Error(t, c.Fault())
	require.False(t, c.Status().Ready)
	_, err := c.Mirror.Store()
	require.ErrorIs(t, err, mirror.ErrNoAnswer)
}

func TestTheSameSourceKeepsTheLinkAndTheStore(t *testing.T) {
	e := startEtcd(t, "first")
	cfg := configFor(t, e.addr)
	c := newCluster(t)
	c.Configure(cfg)
	store := awaitValue(t, c, "name", "first")
	link, err := c.Upstream.Link(t.Context())
	require.NoError(t, err)

	cfg.Mirror.MaxLag, cfg.StrictLeases = time.Minute, true
	c.Configure(cfg)
	e.put(t, "later", "written")
	require.Same(t, store, awaitValue(t, c, "later", "written"))
	require.NoError(t, link.Context().Err())
	status := c.Status()
	require.True(t, status.Ready)
	require.Zero(t, status.Reseeds)
	require.EqualValues(t, 1, status.UpstreamWatches)
	require.Equal(t, store.Rev(), status.Revision)
}

func TestAnotherSourceReplacesTheMirror(t *testing.T) {
	first, second := configFor(t, startEtcd(t, "first").addr), configFor(t, startEtcd(t, "second").addr)
	c := newCluster(t)
	c.Configure(first)
	awaitValue(t, c, "name", "first")
	c.Configure(second)
	awaitValue(t, c, "name", "second")
	require.EqualValues(t, 1, c.Status().Reseeds)
	require.Empty(t, filesIn(t, first.Mirror.Dir))
}

// startEmptyDNS returns the address of a server for which no name exists.
func startEmptyDNS(t *testing.T) string {
	dns, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	var serving contain.Group
	t.Cleanup(func() { _ = dns.Close(); serving.Wait() })
	serving.Go(func() {
		for query := make([]byte, 512); ; {
			n, from, err := dns.ReadFrom(query)
			if err != nil {
				return
			}
			query[2], query[3] = 0x85, 0x83 // An authoritative NXDOMAIN.
			_, _ = dns.WriteTo(query[:n], from)
		}
	})
	return dns.LocalAddr().String()
}

func TestAnotherSourceEndsTheFaultOfTheLast(t *testing.T) {
	cfg, dns := configFor(t, startEtcd(t, "first").addr), startEmptyDNS(t)
	c := newCluster(t)
	c.Configure(Config{SRV: SRV{Domain: "etcd.test.", Resolvers: []string{dns}}, Mirror: cfg.Mirror})
	rig.Eventually(t, "the lookup to fail", func() bool { return strings.Contains(c.Status().Reason, "no usable SRV record") })
	c.Configure(cfg)
	awaitValue(t, c, "name", "first")
}

func TestAClusterWithoutEtcdSaysWhyAndKeepsItsStore(t *testing.T) {
	e := startEtcd(t, "first")
	link := rig.NewLink(t, e.addr)
	cfg := configFor(t, link.Addr)
	c := newCluster(t)
	c.Configure(cfg)
	store := awaitValue(t, c, "name", "first")

	link.Retarget(rig.Addr(t))
	link.Drop()
	rig.Eventually(t, "the loss to be noticed", func() bool { return c.Upstream.Fault() != nil })
	require.ErrorContains(t, c.Fault(), link.Addr)
	require.False(t, c.Status().Ready)
	stale, err := c.Mirror.Store()
	require.NoError(t, err)
	require.Same(t, store, stale)
}

func TestAPanicInAScopedLoopIsTheClustersFault(t *testing.T) {
	contain.SetLog(zap.NewNop())
	cfg := configFor(t, startEtcd(t, "first").addr)
	c := newCluster(t)
	c.Configure(cfg)
	awaitValue(t, c, "name", "first")
	contain.Together(c.Scoped(t.Context()), func(context.Context) { panic("on purpose") })
	require.ErrorContains(t, c.Fault(), "panicked")
}

func TestCloseLeavesNoGoroutineAndNoFile(t *testing.T) {
	cfg := configFor(t, startEtcd(t, "first").addr)
	before := goleak.IgnoreCurrent()
	c := newCluster(t)
	c.Configure(cfg)
	awaitValue(t, c, "name", "first")
	require.Len(t, filesIn(t, cfg.Mirror.Dir), 1)

	c.Close()
	require.Error(t, c.Fault())
	require.Empty(t, filesIn(t, cfg.Mirror.Dir))
	goleak.VerifyNone(t, before, goleak.IgnoreTopFunction(contain.Spare))
}

func filesIn(t *testing.T, dir string) []os.DirEntry {
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	return entries
}
