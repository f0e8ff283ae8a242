package access

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/genproto/googleapis/api/annotations"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// secret is in every value outside the namespace, and in one key that no
// request names.
const secret = "SECRET"

func everyMethod() (all []protoreflect.MethodDescriptor) {
	for _, message := range []proto.Message{&pb.RangeRequest{}, &v3lockpb.LockRequest{}, &v3electionpb.LeaderRequest{}} {
		services := message.ProtoReflect().Descriptor().ParentFile().Services()
		for i := range services.Len() {
			for j := range services.Get(i).Methods().Len() {
				all = append(all, services.Get(i).Methods().Get(j))
			}
		}
	}
	return all
}

// A route sends one request, and returns the replies up to the call's end.
type route func(ctx context.Context, method protoreflect.MethodDescriptor, req proto.Message) ([]proto.Message, error)

func overGRPC(conn *grpc.ClientConn) route {
	return func(ctx context.Context, method protoreflect.MethodDescriptor, req proto.Message) (replies []proto.Message, _ error) {
		name := fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name())
		stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, name)
		if err != nil {
			return nil, err
		}
		_, _ = stream.SendMsg(req), stream.CloseSend() // RecvMsg has the reason.
		for {
			reply := dynamicpb.NewMessage(method.Output())
			if err := stream.RecvMsg(reply); errors.Is(err, io.EOF) {
				return replies, nil
			} else if err != nil {
				return replies, err
			}
			replies = append(replies, reply)
		}
	}
}

func overJSON(client *http.Client, addr string, headers ...string) route {
	return func(ctx context.Context, method protoreflect.MethodDescriptor, req proto.Message) (replies []proto.Message, _ error) {
		path := proto.GetExtension(method.Options(), annotations.E_Http).(*annotations.HttpRule).GetPost()
		if path == "" {
			return nil, errNoRoute
		}
		body, err := protojson.Marshal(req)
		if err != nil {
			return nil, err
		}
		resp, err := request(ctx, client, http.MethodPost, "http://"+addr+path, bytes.NewReader(body), headers...)
		if err != nil {
			return nil, err
		}
		defer func() { _ = resp.Body.Close() }()
		for decoder := json.NewDecoder(resp.Body); decoder.More(); {
			var raw json.RawMessage
			if err := decoder.Decode(&raw); err != nil {
				return replies, err
			}
			reply := dynamicpb.NewMessage(method.Output())
			if err := decodeReply(raw, resp.StatusCode, reply); err != nil {
				return replies, err
			}
			replies = append(replies, reply)
		}
		return replies, nil
	}
}

var errNoRoute = errors.New("the gateway has no route for this method")

// decodeReply undoes the gateway's wrapping of errors and of streamed messages.
func decodeReply(raw json.RawMessage, httpStatus int, reply proto.Message) error {
	var wrapped struct{ Result, Error json.RawMessage }
	if err := json.Unmarshal(raw, &wrapped); err != nil {
		return err
	}
	if wrapped.Result != nil {
		return protojson.Unmarshal(wrapped.Result, reply)
	} else if bytes.HasPrefix(wrapped.Error, []byte("{")) { // Before etcd 3.6, it may also repeat the message.
		raw = wrapped.Error
	} else if httpStatus == http.StatusOK {
		return protojson.Unmarshal(raw, reply)
	}
	var failure struct {
		Code     codes.Code
		GRPCCode codes.Code `json:"grpc_code"`
		Message  string
	}
	if err := json.Unmarshal(raw, &failure); err != nil {
		return err
	}
	return status.Error(cmp.Or(failure.Code, failure.GRPCCode), failure.Message)
}

// clusterState describes all that is in etcd, but for the keys under except and
// the leases that are not in leases.
func clusterState(t *testing.T, c *clientv3.Client, except string, leases ...clientv3.LeaseID) (state []string) {
	t.Helper()
	ctx := rig.Bounded(t)
	kvs, err := c.Get(ctx, "", clientv3.WithPrefix())
	require.NoError(t, err)
	for _, kv := range kvs.Kvs {
		if !strings.HasPrefix(string(kv.Key), except) {
			state = append(state, kv.String())
		}
	}
	for _, id := range leases {
		lease, err := c.TimeToLive(ctx, id)
		require.NoError(t, err)
		state = append(state, fmt.Sprint("lease ", id, lease.GrantedTTL))
	}
	auth, err := c.AuthStatus(ctx)
	require.NoError(t, err)
	members, err := c.MemberList(ctx)
	require.NoError(t, err)
	alarms, err := c.AlarmList(ctx)
	require.NoError(t, err)
	_, compacted := c.Get(ctx, "any", clientv3.WithRev(1))
	return append(state, fmt.Sprint(auth.Enabled, auth.AuthRevision, members.Members, alarms.Alarms, compacted))
}

func TestNothingEscapesANamespaceOrReadOnly(t *testing.T) {
	t.Parallel()
	const (
		common  = "Range RangeStream Txn Watch LeaseTimeToLive LeaseLeases MemberList Status Alarm Authenticate AuthStatus"
		writing = " Put DeleteRange LeaseGrant LeaseRevoke LeaseKeepAlive Lock Unlock Campaign Proclaim Leader Observe Resign"
		looking = " Hash HashKV UserGet UserList RoleGet RoleList"
	)
	for name, c := range map[string]struct{ handler, offered string }{
		"namespace": {"namespace /ns/", common + writing},
		"read_only": {"read_only", common + looking},
		"both":      {"namespace /ns/\nread_only\nreads mirror", common},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			confined, readOnly := strings.Contains(c.handler, "namespace"), strings.Contains(c.handler, "read_only")
			etcd := rig.StartQuickEtcd(t)
			admin := etcd.Client()
			foreign, own := grant(t, admin), grant(t, admin)
			outside := []string{"\x00", "/", "/ns", "/ns0", "/out", "/out/1", "\xff"}
			for _, key := range append([]string{"/out/" + secret}, outside...) {
				rig.Put(t, admin, key, secret, clientv3.WithLease(foreign))
			}
			rig.Put(t, admin, "/ns//out/1", "inside", clientv3.WithLease(own))
			addUser(t, admin, "root")
			addUser(t, admin, "alice")
			state := func() []string {
				if !readOnly {
					return clusterState(t, admin, "/ns/", foreign)
				}
				leases, err := admin.Leases(rig.Bounded(t))
				require.NoError(t, err)
				return append(clusterState(t, admin, "nothing", foreign, own), fmt.Sprint(leases.Revision, len(leases.Leases)))
			}
			before := state()

			proxy := startProxy(t, etcd.Addr, "", c.handler)
			f := filler{
				keys: append([]string{"", "../out/1"}, outside...), names: []string{"root", "alice", "new"},
				leases: []int64{int64(foreign), int64(own), 77}, numbers: []int64{1, 2, 5, 9},
			}
			for protocol, send := range map[string]route{"gRPC": overGRPC(rig.Conn(t, proxy.Addr)), "JSON": overJSON(httpClient(t), proxy.Addr)} {
				f.rng = rand.New(rand.NewPCG(2, 0))
				for _, method := range everyMethod() {
					offered := slices.Contains(strings.Fields(c.offered), string(method.Name()))
					var calls errgroup.Group
					for range attempts(method, offered) {
						req := f.fill(dynamicpb.NewMessage(method.Input()))
						calls.Go(func() error { return attempt(rig.Bounded(t), send, method, req, offered, confined) })
					}
					require.NoError(t, calls.Wait(), "%s over %s", method.Name(), protocol)
					require.Equal(t, before, state(), "after %s over %s", method.Name(), protocol)
				}
			}
		})
	}
}

func attempts(method protoreflect.MethodDescriptor, offered bool) int {
	switch {
	case !offered:
		return 2
	case method.Name() == "Txn":
		return 150
	}
	return 40
}

// attempt makes one call, and says what was wrong with its answer.
func attempt(ctx context.Context, send route, method protoreflect.MethodDescriptor, req proto.Message, offered, confined bool) error {
	if offered && slices.Contains([]protoreflect.Name{"Watch", "Lock", "Campaign", "Observe"}, method.Name()) {
		// These need not ever end.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, 400*time.Millisecond)
		defer cancel()
	}
	replies, err := send(ctx, method, req)
	if errors.Is(err, errNoRoute) {
		return nil
	}
	refused := strings.HasPrefix(status.Convert(err).Message(), "etcd_proxy: ")
	dependsOnRequest := slices.Contains([]protoreflect.Name{"Txn", "Alarm", "LeaseRevoke"}, method.Name())
	if refused == offered && (!offered || !dependsOnRequest) {
		return fmt.Errorf("{%v} got %v, %w", req, replies, err)
	}
	for _, reply := range replies {
		if wire, err := proto.Marshal(reply); err != nil {
			return err
		} else if confined && bytes.Contains(wire, []byte(secret)) {
			return fmt.Errorf("{%v} leaked {%v}", req, reply)
		}
	}
	return nil
}

func TestAMethodThatALaterEtcdAddsIsRefusedUnderARestriction(t *testing.T) {
	t.Parallel()
	options := rig.ProxyOptions{Endpoints: []string{rig.StartQuickEtcd(t).Addr}}
	confined, readOnly := options.AddSite(t, "namespace /ns/"), options.AddSite(t, "read_only")
	open := rig.StartProxy(t, options).Addr
	for addr, want := range map[string]codes.Code{open: codes.Unimplemented, confined: codes.PermissionDenied, readOnly: codes.PermissionDenied} {
		err := rig.Conn(t, addr).Invoke(rig.Bounded(t), "/etcdserverpb.KV/Later", &pb.RangeRequest{}, &pb.RangeResponse{})
		require.Equal(t, want, status.Code(err), err)
	}
}
