package logins

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestEtcdJudgesEachWrongPassword(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), startEtcd(t)
	conn := rig.Conn(t, startProxy(t, etcd.Addr).Addr)
	rig.Login(t, conn, "alice", alicePassword)
	before := judged(etcd)
	guesses := [][2]string{
		{"alice", "wrong"}, {"alice", "wrong"}, {"alice", ""}, {"alice", alicePassword + " "}, {"alice", rootPassword},
		{"Alice", alicePassword}, {"root", alicePassword}, {"", alicePassword}, {"alic", "e" + alicePassword},
	}
	for _, guess := range guesses {
		_, err := logIn(ctx, conn, guess[0], guess[1])
		require.ErrorIs(t, err, rpctypes.ErrGRPCAuthFailed, "%q", guess)
	}
	require.Equal(t, before+len(guesses), judged(etcd))
}

// A guesser who hangs up on each slow answer would find the password by the one quick answer. Here
// etcd's answers are held back, so any answer at all is quicker than etcd's.
func TestCancelledGuessesAreNoQuickerThanOnEtcd(t *testing.T) {
	t.Parallel()
	const (
		fleetHost = 1
		guesses   = 100
		// suspicion is well within the time for which so many guesses count.
		suspicion = 1500 * time.Millisecond
	)
	for name, hostOf := range map[string]func(guess int) byte{
		"from one address":         func(int) byte { return 2 },
		"each from a new address":  func(guess int) byte { return byte(2 + guess) },
		"from the fleet's address": func(int) byte { return fleetHost },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, etcd := rig.Bounded(t), startEtcd(t)
			relay := rig.NewRelay(t, etcd.Addr)
			proxy := startProxy(t, relay.Addr)
			conns := map[byte]*grpc.ClientConn{fleetHost: connFrom(t, fleetHost, proxy.Addr)}
			token := rig.Login(t, conns[fleetHost], "alice", alicePassword)
			for guess := range guesses + 1 {
				if host := hostOf(guess); conns[host] == nil {
					conns[host] = connFrom(t, host, proxy.Addr)
					require.NoError(t, read(ctx, conns[host], token, "alice/key"))
				}
			}
			before := relay.Calls(pb.Auth_Authenticate_FullMethodName)
			defer relay.Hold(pb.Auth_Authenticate_FullMethodName)()

			// A round that takes too long shows nothing, as etcd could have judged its guesses meanwhile.
			rig.Eventually(t, "a round of guesses within "+suspicion.String(), func() bool {
				began := time.Now()
				guessing, hangUp := context.WithCancel(ctx)
				defer hangUp()
				for guess := range guesses {
					sendLogin(guessing, t, conns[hostOf(guess)], "alice", fmt.Sprint("guess ", guess))
				}
				// This read follows the guesses to the proxy.
				require.NoError(t, read(ctx, conns[hostOf(guesses-1)], token, "alice/key"))
				hangUp()

				brief, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
				defer cancel()
				_, err := logIn(brief, conns[hostOf(guesses)], "alice", alicePassword)
				if time.Since(began) > suspicion {
					return false
				}
				require.Error(t, err, "the right guess was answered ahead of etcd")
				return true
			})
			require.LessOrEqual(t, relay.Calls(pb.Auth_Authenticate_FullMethodName)-before, 2, "a cancelled guess must keep its turn")
			if hostOf(0) != fleetHost {
				require.Equal(t, token, rig.Login(t, conns[fleetHost], "alice", alicePassword), "the fleet's own login")
			}
		})
	}
}

func TestABystanderIsServedInAStormOfLogins(t *testing.T) {
	// The storm is minutes of work for etcd, at bcrypt's default cost.
	const connections, loginsEach = 50, 100
	ctx, etcd := rig.Bounded(t), startEtcd(t, "--bcrypt-cost=10")
	proxy := startProxy(t, etcd.Addr)
	bystander := connFrom(t, 2, proxy.Addr)
	token := rig.Login(t, bystander, "alice", alicePassword)

	before := judged(etcd)
	for i := range connections {
		conn := rig.Conn(t, proxy.Addr)
		for j := range loginsEach {
			sendLogin(ctx, t, conn, "alice", fmt.Sprint("guess ", i, j))
		}
	}
	for range 10 {
		put := &pb.PutRequest{Key: []byte("alice/key")}
		rig.Must(t)(pb.NewKVClient(bystander).Put(metadata.AppendToOutgoingContext(ctx, "token", token), put))
		require.NoError(t, read(ctx, bystander, token, "alice/key"))
		require.Equal(t, token, rig.Login(t, bystander, "alice", alicePassword), "a repeated login")
	}
	rig.Login(t, bystander, "root", rootPassword)
	reached := judged(etcd) - before
	require.Greater(t, reached, 1, "the storm's logins must go on")
	require.Less(t, reached, connections*loginsEach/2, "a first login from elsewhere must not wait for the storm's end")
}
