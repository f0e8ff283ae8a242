package discovery

import (
	"fmt"
	"net/http"
	"path"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestTheServiceSharesASite(t *testing.T) {
	t.Parallel()
	cluster := "endpoints " + startStore(t).Addr
	serve := func(t *testing.T, options rig.DiscoveryOptions) *rig.Discovery {
		options.Cluster = cluster
		return rig.StartDiscovery(t, options)
	}
	get := func(t *testing.T, address string) string {
		return open(t, http.MethodGet, address, "", "").text(t, http.StatusOK)
	}

	t.Run("with other handlers", func(t *testing.T) {
		d := serve(t, rig.DiscoveryOptions{Site: "respond other\nencode gzip"})
		require.Equal(t, "other", get(t, d.URL+"/"))
		require.Equal(t, "other", get(t, d.URL+"/news"))
		register(t, d, d.Mint(1), 1)
	})

	t.Run("under a path prefix", func(t *testing.T) {
		addr := rig.Addr(t)
		base := "http://" + addr
		rig.StartCaddy(t, rig.Config{
			Global: "etcd {\n" + cluster + "\n}",
			Sites:  base + " {\nhandle_path /discovery/* {\netcd_discovery\n}\n@grpc protocol grpc\netcd_discovery @grpc\nrespond other\n}",
		})
		link := get(t, base+"/discovery/new")
		token := path.Base(link)
		require.Equal(t, base+"/discovery/"+token, link)
		require.Equal(t, "other", get(t, base+"/new"))
		v2(t, http.StatusCreated, http.MethodPut, link+"/1", form(registration(1)))
		require.Equal(t, []string{registration(1)}, listV3(t, rig.Client(t, addr), token))
		require.Contains(t, page(t, link), "--discovery "+link+"<")
		require.Contains(t, page(t, link), "--discovery-endpoints "+base+"<")
	})

	t.Run("with etcd_proxy, which takes gRPC and /health", func(t *testing.T) {
		d := serve(t, rig.DiscoveryOptions{Site: "etcd_proxy"})
		require.Contains(t, get(t, d.URL+"/health"), `"health"`)
		token, client := d.Mint(1), rig.Client(t, d.Addr)
		_, err := client.Put(rig.Bounded(t), "any key", "")
		require.NoError(t, err)
		register(t, d, token, 1)
		require.Empty(t, listV3(t, client, token))
	})

	t.Run("until it is removed, which ends its waits", func(t *testing.T) {
		d := serve(t, rig.DiscoveryOptions{})
		pending := open(t, http.MethodGet, d.URL+"/"+d.Mint(1)+"?wait=true", "", "")
		require.NoError(t, d.Reload(rig.Config{Global: "etcd {\n" + cluster + "\n}", Sites: d.URL + " {\nrespond other\n}"}))
		require.Empty(t, pending.text(t, http.StatusOK))
	})

	t.Run("under a public_url", func(t *testing.T) {
		d := serve(t, rig.DiscoveryOptions{Handler: "public_url https://discovery.test/etcd/"})
		link := get(t, d.URL+"/new")
		token := path.Base(link)
		require.Equal(t, "https://discovery.test/etcd/"+token, link)
		require.Contains(t, page(t, d.URL+"/"+token), "--discovery-endpoints https://discovery.test:443 --discovery-insecure-transport=false")
	})
}

func TestTokensStayOutOfTheAccessLog(t *testing.T) {
	t.Parallel()
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{Site: "log"})
	token := d.Mint(1)
	register(t, d, token, 1)
	page(t, d.URL+"/"+token)
	v2(t, http.StatusOK, http.MethodDelete, d.URL+"/"+token+"/1", "")
	require.NoError(t, d.Stop())
	require.Contains(t, d.Log(), `"uri":"/new?size=1"`)
	require.Contains(t, d.Log(), "freed a slot")
	require.NotContains(t, d.Log(), token)
}

func TestWaitsOutlastCaddysIdleTimeouts(t *testing.T) {
	t.Parallel()
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{Global: "servers {\nprotocols h1 h2c\ntimeouts {\nread_body_idle 1s\nwrite_idle 1s\n}\n}"})
	ctx, conn, token := rig.Bounded(t), rig.Conn(t, d.Addr), d.Mint(1)
	stream, err := pb.NewWatchClient(conn).Watch(ctx)
	require.NoError(t, err)
	create := &pb.WatchCreateRequest{Key: []byte(membersKey(token)), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(membersKey(token)))}
	require.NoError(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
	_, err = stream.Recv()
	require.NoError(t, err)
	pending := open(t, http.MethodGet, d.URL+"/"+token+"?wait=true", "", "")

	// A later call that sends no request shows that the timeout has passed.
	silent, err := conn.NewStream(ctx, &pb.Watch_ServiceDesc.Streams[0], pb.KV_Range_FullMethodName)
	require.NoError(t, err)
	require.Error(t, silent.RecvMsg(new(pb.RangeResponse)))
	require.NoError(t, ctx.Err())

	register(t, d, token, 1)
	resp, err := stream.Recv()
	require.NoError(t, err)
	require.Len(t, resp.Events, 1)
	require.Equal(t, registration(1), pending.v2(t, http.StatusOK).Node.Value)
}

func TestAServiceWithoutItsStoreSaysSo(t *testing.T) {
	t.Parallel()
	store := startStore(t)
	d := startOn(t, store, "")
	token := d.Mint(1)
	store.Kill()
	rig.Eventually(t, "/health to fail", func() bool {
		status, _ := d.Request(http.MethodGet, "/health", "")
		return status == http.StatusServiceUnavailable
	})
	// A 404 would make a member exit, and the cause would show etcd's address.
	for _, path := range []string{"/health", "/new", "/" + token} {
		body := open(t, http.MethodGet, d.URL+path, "", "").text(t, http.StatusServiceUnavailable)
		require.Contains(t, body, "cannot reach its store")
		require.NotContains(t, body, store.Addr)
	}
}

func TestTokensAreKeptWithTheProxysCredential(t *testing.T) {
	t.Parallel()
	store := startStore(t)
	rig.EnableAuth(t, store.Client(), "secret",
		rig.NewUser("reader", "secret", rig.Read("")), rig.NewUser("keeper", "secret", rig.Read(""), rig.ReadWrite("/_etcd/")))
	as := func(user string) rig.DiscoveryOptions {
		return rig.DiscoveryOptions{Cluster: fmt.Sprintf("endpoints %s\nusername %s\npassword secret", store.Addr, user)}
	}

	d := rig.StartDiscovery(t, as("reader"))
	open(t, http.MethodGet, d.URL+"/new", "", "").text(t, http.StatusServiceUnavailable)
	require.Contains(t, d.Log(), "readwrite on --prefix /_etcd/")

	d = rig.StartDiscovery(t, as("keeper"))
	token := d.Mint(1)
	register(t, d, token, 1)
	require.Equal(t, []string{registration(1)}, listV3(t, rig.Client(t, d.Addr), token))
}

func TestAWaitSendsItsHeadersAtOnceBehindEncode(t *testing.T) {
	t.Parallel()
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{Site: "encode gzip"})
	token := d.Mint(1)
	pending := open(t, http.MethodGet, d.URL+"/"+token+"?wait=true", "", "")
	register(t, d, token, 1)
	require.Equal(t, registration(1), pending.v2(t, http.StatusOK).Node.Value)
}
