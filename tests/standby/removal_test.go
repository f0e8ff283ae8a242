package standby

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAReadAtAMemberThatIsRemovedEndsWithoutAPanic(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	direct := etcd.Client()
	for i := range 50 {
		putEventually(t, direct, fmt.Sprint("key/", i), strings.Repeat("v", 200_000))
	}
	n := startNode(t, "heir", endpoints(etcd))
	n.WaitReady()
	n.promote("")

	// The member reads a page, and waits for the window before it reads the next.
	ctx, kv := rig.Bounded(t), pb.NewKVClient(rig.Conn(t, n.clientAddr, grpc.WithStaticStreamWindowSize(64<<10)))
	pages, err := kv.RangeStream(ctx, &pb.RangeRequest{Key: []byte("key/"), RangeEnd: []byte("key0")})
	require.NoError(t, err)
	_, err = pages.Header()
	require.NoError(t, err)

	id := members(t, direct)["heir"]
	eventually(t, "the removal", func() bool {
		_, _ = direct.MemberRemove(ctx, id)
		return len(members(t, direct)) == 1
	})
	eventually(t, "the member to stop", func() bool { return n.role() == "proxy" })
	for err == nil {
		_, err = pages.Recv()
	}
	require.Equal(t, codes.Unavailable, status.Code(err), err)
	n.awaitSetAside()
	requireAllServe(t, n)
	require.NotContains(t, n.Log(), "panic")
}
