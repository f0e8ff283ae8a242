package faults

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestSerializableReadsAreAnsweredForStaleReadsAndNoLonger(t *testing.T) {
	t.Parallel()
	const window = 10 * time.Second
	for name, lose := range map[string]func(*rig.Etcd){"killed": (*rig.Etcd).Kill, "frozen": (*rig.Etcd).Freeze} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := rig.StartEtcd(t)
			rig.Put(t, etcd.Client(), "k", "known")
			proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Handler: "reads mirror\nstale_reads " + window.String()})
			kv := pb.NewKVClient(rig.Conn(t, proxy.Addr))
			read := func(ctx context.Context, serializable bool) error {
				resp, err := kv.Range(ctx, &pb.RangeRequest{Key: []byte("k"), Serializable: serializable})
				if err == nil {
					require.Equal(t, "known", string(resp.Kvs[0].Value))
				}
				return err
			}
			require.NoError(t, read(rig.Bounded(t), false))

			lose(etcd)
			lost := time.Now()
			require.NoError(t, read(rig.Bounded(t), true))
			require.Error(t, read(briefly(t), false))
			require.Error(t, read(clientv3.WithRequireLeader(briefly(t)), true))
			var lastAsked time.Time
			rig.Eventually(t, "stale reads to end", func() bool {
				asked := time.Now()
				err := read(rig.Bounded(t), true)
				if err == nil {
					lastAsked = asked
				}
				return err != nil
			})
			require.Less(t, lastAsked.Sub(lost), window)
			require.Greater(t, time.Since(lost), window/2)
			require.Error(t, read(briefly(t), false))
		})
	}
}

func TestAStaleReadIsOnlyOfWhatEtcdHadAllowedThatCaller(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t, "--bcrypt-cost=4")
	admin, ctx := etcd.Client(), rig.Bounded(t)
	ok := func(_ any, err error) { require.NoError(t, err) }
	for _, user := range []string{"alice", "bob"} {
		ok(admin.UserAdd(ctx, user, "secret"))
		ok(admin.RoleAdd(ctx, user))
		ok(admin.UserGrantRole(ctx, user, user))
	}
	for _, key := range []string{"read", "unread", "withdrawn"} {
		ok(admin.RoleGrantPermission(ctx, "alice", key, "", clientv3.PermissionType(clientv3.PermRead)))
	}
	// The proxy has known auth to be off.
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: "username root\npassword secret", Handler: "reads mirror\nstale_reads 1h"})
	rig.EnableAuth(t, rig.Client(t, proxy.Addr), "secret")
	conn := rig.Conn(t, proxy.Addr)
	tokens := map[string]string{}
	for _, user := range []string{"alice", "bob"} {
		resp, err := pb.NewAuthClient(conn).Authenticate(ctx, &pb.AuthenticateRequest{Name: user, Password: "secret"})
		require.NoError(t, err)
		tokens[user] = resp.Token
	}
	read := func(ctx context.Context, user, key string) error {
		_, err := pb.NewKVClient(conn).Range(metadata.AppendToOutgoingContext(ctx, "token", tokens[user]), &pb.RangeRequest{Key: []byte(key), Serializable: true})
		return err
	}
	proxy.WaitReady()
	require.NoError(t, read(ctx, "alice", "read"))
	require.NoError(t, read(ctx, "alice", "withdrawn"))
	root := rig.ClientWith(t, clientv3.Config{Endpoints: []string{etcd.Addr}, Username: "root", Password: "secret"})
	ok(root.RoleRevokePermission(ctx, "alice", "withdrawn", ""))
	rig.Eventually(t, "the right to be gone", func() bool { return read(ctx, "alice", "withdrawn") != nil })

	etcd.Kill()
	require.NoError(t, read(rig.Bounded(t), "alice", "read"))
	for _, refused := range [][2]string{{"alice", "withdrawn"}, {"alice", "unread"}, {"alice", "forbidden"}, {"bob", "read"}, {"nobody", "read"}} {
		require.Error(t, read(briefly(t), refused[0], refused[1]), "%q", refused)
	}
	require.NoError(t, read(rig.Bounded(t), "alice", "read"))
}

func TestThatAuthWasOffOnceIsNotEnoughForAStaleRead(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t, "--bcrypt-cost=4")
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: "username root\npassword secret", Handler: "reads mirror"})
	require.False(t, statusOf(t, proxy).Auth)
	rig.EnableAuth(t, etcd.Client(), "secret")
	read := func(ctx context.Context) error {
		_, err := pb.NewKVClient(rig.Conn(t, proxy.Addr)).Range(ctx, &pb.RangeRequest{Key: []byte("k"), Serializable: true})
		return err
	}
	require.Error(t, read(rig.Bounded(t)))
	etcd.Kill()
	proxy.Change(func(o *rig.ProxyOptions) { o.Handler += "\nstale_reads 1h" })
	require.Error(t, read(briefly(t)))
}
