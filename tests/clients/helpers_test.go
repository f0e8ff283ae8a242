package clients

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const password = "open-sesame"

// A world is one etcd member behind one proxy, which takes its clients' addresses from X-Forwarded-For.
type world struct {
	*rig.Proxy
	t    *testing.T
	etcd *rig.Etcd
	// direct is root's client of etcd itself.
	direct *clientv3.Client
}

// start also makes the test parallel. With users, auth is on, and each may write under /<name>/.
func start(t *testing.T, options rig.ProxyOptions, etcdFlags []string, users ...string) *world {
	t.Helper()
	t.Parallel()
	return startBefore(t, rig.StartQuickEtcd(t, etcdFlags...), options, users...)
}

func startBefore(t *testing.T, etcd *rig.Etcd, options rig.ProxyOptions, users ...string) *world {
	t.Helper()
	w := &world{t: t, etcd: etcd, direct: etcd.Client()}
	for _, name := range users {
		rig.AddUser(t, w.direct, rig.NewUser(name, password, rig.ReadWrite("/"+name+"/")))
	}
	if len(users) > 0 {
		rig.EnableAuth(t, w.direct, password)
		w.direct = rig.ClientAs(t, w.etcd.Addr, "root", password)
		options.Cluster += "\nusername root\npassword " + password
	}
	options.Endpoints = []string{w.etcd.Addr}
	options.Global += "\nservers {\nprotocols h1 h2 h2c\ntrusted_proxies static 127.0.0.1\n}"
	w.Proxy = rig.StartProxy(t, options)
	return w
}

func startWith(t *testing.T, handler string, users ...string) *world {
	t.Helper()
	return start(t, rig.ProxyOptions{Handler: handler}, nil, users...)
}

func (w *world) reload(handler string) {
	w.t.Helper()
	w.Change(func(o *rig.ProxyOptions) { o.Handler = handler })
}

// reachBy makes the proxy reach etcd at the address of a link or a relay.
func (w *world) reachBy(addr string) {
	w.t.Helper()
	w.Change(func(o *rig.ProxyOptions) { o.Endpoints, o.Cluster = []string{addr}, "member_sync off" })
	w.WaitReady()
}

func (w *world) user(name string) *clientv3.Client {
	return rig.ClientAs(w.t, w.Addr, name, password)
}

// from returns a context whose calls are those of the client at an address.
func (w *world) from(ip string) context.Context {
	return metadata.AppendToOutgoingContext(rig.Bounded(w.t), "x-forwarded-for", ip)
}

// login returns a context with a token from the server at addr.
func (w *world) login(addr, name string) context.Context {
	w.t.Helper()
	return w.withToken(rig.Login(w.t, rig.Conn(w.t, addr), name, password))
}

func (w *world) withToken(token string) context.Context {
	return metadata.AppendToOutgoingContext(rig.Bounded(w.t), "token", token)
}

// A report has the fields of all the admin routes, by the names that the manual gives them.
type report struct {
	Clients []client
	Watches []watch
	Leases  []struct {
		ID, Client string
		TTL        int64
		Keys       []string
		Locks      []lock
	}
	Hot       []hotKey
	Sizes     []size
	Truncated bool
}

type (
	client struct {
		Name                                                          string
		Connections, Streams, Watches, Leases, Calls, Writes, Refused int64
		Refusals                                                      map[string]int64
		BytesIn                                                       int64 `json:"bytes_in"`
		BytesOut                                                      int64 `json:"bytes_out"`
	}
	watch struct {
		Client, Key string
		RangeEnd    string `json:"range_end"`
		Revision    int64
	}
	lock struct {
		Name string
		Held bool
	}
	hotKey struct {
		Key           string
		Reads, Writes int64
		Client        string
	}
	size struct {
		Prefix      string
		Keys, Bytes int64
	}
)

func (w *world) ask(path string) (r report) {
	w.t.Helper()
	status, body := w.Get(path)
	require.Equal(w.t, http.StatusOK, status, body)
	require.NoError(w.t, json.Unmarshal([]byte(body), &r))
	return r
}

// account is the zero client if there is none.
func (w *world) account(name string) client {
	w.t.Helper()
	for _, c := range w.ask("/etcd/clients").Clients {
		if c.Name == name {
			return c
		}
	}
	return client{}
}

func get(ctx context.Context, conn *grpc.ClientConn, key string) error {
	_, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte(key)})
	return err
}

// A watchStream is a raw one, which hides no end and no refusal.
type watchStream struct {
	pb.Watch_WatchClient
	t *testing.T
}

func openWatches(ctx context.Context, t *testing.T, conn *grpc.ClientConn, keys ...string) watchStream {
	t.Helper()
	stream, err := pb.NewWatchClient(conn).Watch(ctx)
	require.NoError(t, err)
	s := watchStream{stream, t}
	for _, key := range keys {
		require.Empty(t, s.create(key).CancelReason)
	}
	return s
}

// create takes a key that ends in a slash for a prefix.
func (s watchStream) create(key string) *pb.WatchResponse {
	s.t.Helper()
	req := &pb.WatchCreateRequest{Key: []byte(key)}
	if strings.HasSuffix(key, "/") {
		req.RangeEnd = []byte(clientv3.GetPrefixRangeEnd(key))
	}
	require.NoError(s.t, s.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: req}}))
	return s.next()
}

func (s watchStream) next() *pb.WatchResponse {
	s.t.Helper()
	resp, err := s.Recv()
	require.NoError(s.t, err)
	return resp
}

// revisions reads n events.
func (s watchStream) revisions(n int) (revisions []int64) {
	s.t.Helper()
	for len(revisions) < n {
		for _, e := range s.next().Events {
			revisions = append(revisions, e.Kv.ModRevision)
		}
	}
	return revisions
}

func hex(id clientv3.LeaseID) string { return fmt.Sprintf("%x", id) }
