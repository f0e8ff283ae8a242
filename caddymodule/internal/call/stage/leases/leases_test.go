package leases

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/account"
)

type service struct {
	told    []string
	refusal error
}

func (s *service) Granted(_ context.Context, client account.Name, resp *pb.LeaseGrantResponse, chosen bool) error {
	s.told = append(s.told, fmt.Sprint(client, " has ", resp.ID, " ", chosen))
	return s.refusal
}

func (s *service) Revoked(id int64) { s.told = append(s.told, fmt.Sprint(id, " has ended")) }

func (*service) Correct(_ context.Context, resp *pb.LeaseTimeToLiveResponse) error {
	resp.TTL = 3
	return nil
}

func TestTheServiceSeesEachReplyFirst(t *testing.T) {
	var s service
	client := pb.NewLeaseClient(new(calltest.Bench).Conn(calltest.Answers(&pb.LeaseGrantResponse{ID: 7, TTL: 60}), Stage{&s}))
	_, err := client.LeaseGrant(t.Context(), &pb.LeaseGrantRequest{})
	require.NoError(t, err)
	left, err := client.LeaseTimeToLive(t.Context(), &pb.LeaseTimeToLiveRequest{ID: 7})
	require.NoError(t, err)
	require.EqualValues(t, 3, left.TTL)
	_, err = client.LeaseRevoke(t.Context(), &pb.LeaseRevokeRequest{ID: 7})
	require.NoError(t, err)

	s.refusal = status.Error(codes.Unavailable, "no owner key")
	_, err = client.LeaseGrant(t.Context(), &pb.LeaseGrantRequest{ID: 7})
	require.ErrorIs(t, err, s.refusal)
	require.Equal(t, []string{"ip:192.0.2.1 has 7 false", "7 has ended", "ip:192.0.2.1 has 7 true"}, s.told)
}
