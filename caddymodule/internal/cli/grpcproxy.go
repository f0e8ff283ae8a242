package cli

import (
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cli/grpcproxy"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

func grpcProxyCommand() *cobra.Command {
	start := &cobra.Command{
		Use:   "start [flags]",
		Short: `Runs the proxy with the flags of "etcd grpc-proxy start", and no config file`,
		Long: `Runs the proxy with the flags of "etcd grpc-proxy start", and no config file.

If etcd has auth on, set CADDY_ETCD_USERNAME and CADDY_ETCD_PASSWORD to a user that
may read every key. The admin API is off unless CADDY_ADMIN has an address for it.`,
		Args: cobra.NoArgs,
	}
	flags := grpcproxy.NewFlags(start.Flags())
	printOnly := start.Flags().Bool("print-caddyfile", false, "Print the Caddyfile that these flags stand for, and exit")
	start.RunE = func(cmd *cobra.Command, _ []string) error {
		caddyfile, notes, err := flags.Translate()
		if err != nil {
			return err
		}
		for _, note := range notes {
			fmt.Fprintln(os.Stderr, "note:", note)
		}
		if *printOnly {
			_, err := io.WriteString(os.Stdout, caddyfile)
			return err
		}
		release, err := flags.ClaimAddresses()
		if err != nil {
			return err
		}
		defer release()
		return runCaddyfile(cmd.Root(), caddyfile)
	}
	cmd := &cobra.Command{Use: "grpc-proxy", Short: `Stands in for "etcd grpc-proxy"`}
	cmd.AddCommand(start)
	return cmd
}

// runCaddyfile gives the text to "caddy run" as its standard input, so that it behaves as it
// would from a file.
func runCaddyfile(root *cobra.Command, text string) error {
	stdin, feed, err := os.Pipe()
	if err != nil {
		return err
	}
	contain.Go(func() {
		defer feed.Close()
		_, _ = io.WriteString(feed, text) // Caddy reports a config that is cut short.
	})
	os.Stdin = stdin
	run, args, err := root.Find([]string{"run", "--config=-", "--adapter=caddyfile"})
	if err == nil {
		err = run.ParseFlags(args)
	}
	if err != nil {
		return err
	}
	return run.RunE(run, nil)
}
